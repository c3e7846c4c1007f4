"""NVIDIA GPUs, through cuda-bindings. Only `driver` can be imported without it."""
