"""The OpenCL backend's own passes over kernels."""
