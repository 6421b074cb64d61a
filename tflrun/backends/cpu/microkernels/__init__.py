"""The loop nests that are written by hand for each kind of kernel, in LLVM IR."""
