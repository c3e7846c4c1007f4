"""A small builder, so that kernels read as Python, and the compiler behind it."""
