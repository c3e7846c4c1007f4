"""`stolon train`, and its files of data."""
