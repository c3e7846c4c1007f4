"""A model split into stages, each in a worker process on this machine or on a cluster."""
