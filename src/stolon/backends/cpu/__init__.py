"""Running kernels on the host's cores."""
