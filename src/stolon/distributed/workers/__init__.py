"""A worker's program, and its control channel to the owner."""
