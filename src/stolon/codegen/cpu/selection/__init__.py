"""Kernels that sort and select, so that the work done depends on the data."""
