"""Seeded random graphs with tensors large enough to reach the backends' tuned kernels."""
