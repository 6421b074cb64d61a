"""Fits a decoded file to one input of a model: layout, size, normalization and type."""
