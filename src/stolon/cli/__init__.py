"""The `stolon` command."""
