"""The hand-over between compiling and running: a model as plain data."""
