"""The models and inputs that the benchmarks share."""
