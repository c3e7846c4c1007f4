"""OpenCL devices, through pyopencl. Only `driver` can be imported without it."""
