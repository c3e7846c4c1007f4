"""Kernels for GPUs, as one C text that OpenCL and CUDA both compile."""
