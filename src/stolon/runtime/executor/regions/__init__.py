"""Runs branches, loops and sizes that depend on data in the native driver."""
