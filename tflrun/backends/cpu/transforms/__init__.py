"""The CPU's own passes: they give each kernel the form that its microkernel needs."""
