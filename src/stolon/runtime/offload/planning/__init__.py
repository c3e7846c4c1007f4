"""Fitting compiled segments into a memory limit. It rearranges launches, and needs no compiler."""
