"""A view inside: the trace of a profile, the flight recorder and the HTML report."""
