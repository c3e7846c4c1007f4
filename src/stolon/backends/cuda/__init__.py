"""NVIDIA GPUs, through cuda-bindings."""
