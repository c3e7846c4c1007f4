"""The builder in which every kernel is written, and its two renderers: LLVM for CPUs, and C for GPUs."""
