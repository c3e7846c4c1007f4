"""Fused attention on a GPU."""
