"""Writes results: whole files, and files that grow during a stream."""
