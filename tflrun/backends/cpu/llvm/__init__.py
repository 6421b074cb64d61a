"""Emits LLVM IR for expressions, and compiles it to object code."""
