"""A view inside: the trace of a profile, and the flight recorder."""
