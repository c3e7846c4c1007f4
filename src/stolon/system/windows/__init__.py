"""The names of `posix/`, on Windows."""
