"""Runs a compiled program: picks its variant, and fires its steps as actors."""
