"""Fair timing of Stolon and its peers, for `stolon bench` and the project's benchmarks."""
