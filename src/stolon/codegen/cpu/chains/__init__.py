"""Layers that run as one kernel, so that what passes between them stays in the cache."""
