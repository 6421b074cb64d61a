"""Hand-written loop nests in LLVM IR, one for each kind of kernel."""
