"""Rearranges the launches of compiled segments to keep a memory limit. It needs no compiler."""
