"""Convolutions, matrix products, pooling and attention."""
