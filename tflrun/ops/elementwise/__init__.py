"""Operators that compute each output element from the same position of their operands."""
