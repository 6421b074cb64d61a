"""Loads and runs compiled segments: memory, the thread pool and programs."""
