"""Fuses a graph into a list of kernels, places them on devices, and groups their launches into segments."""
