"""Opens devices, builds programs, and runs them."""
