"""Passes over a module's graphs, which run once when it is loaded."""
