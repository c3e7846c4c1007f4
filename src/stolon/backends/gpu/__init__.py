"""What OpenCL and CUDA devices share. Each brings only a `Driver`."""
