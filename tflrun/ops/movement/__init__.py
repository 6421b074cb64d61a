"""Operators that rearrange elements without computing new values."""
