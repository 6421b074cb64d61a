"""Inspecting, timing, testing and comparing models: library code that returns data."""
