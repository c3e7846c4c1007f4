"""With this folder on PYTHONPATH, Stolon and its workers compile code that any emulated x86-64 can run."""

from stolon.backends.cpu import target

LEVEL = target.named_target("x86-64-v2")
target.host_target = lambda: LEVEL
