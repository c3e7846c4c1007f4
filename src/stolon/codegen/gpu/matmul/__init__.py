"""Matmul and convolution on a GPU."""
