"""The edges that carry tensors between stages."""
