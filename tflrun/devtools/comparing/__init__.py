"""Layer-by-layer comparison: of a backend with the reference, and of one model with another."""
