"""Matmul and convolution on a CPU, and the register tile under them."""
