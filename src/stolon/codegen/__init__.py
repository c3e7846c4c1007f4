"""From the IR to a program: which kernels there are, how they address memory, and their code."""
