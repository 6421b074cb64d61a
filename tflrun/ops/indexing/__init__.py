"""Operators whose addresses come from data: gathers, scatters and searches."""
