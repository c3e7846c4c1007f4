"""Rewrites of the IR that do not depend on the device."""
