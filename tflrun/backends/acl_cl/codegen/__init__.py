"""Specializes the templates in `cl_kernels/` to kernels, and emits the programs' OpenCL C."""
