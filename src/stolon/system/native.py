"""This system's own forms of files, memory and threads."""

import sys

if sys.platform == "win32":
    from stolon.system.windows import files, memory, threads
else:
    from stolon.system.posix import files, memory, threads

__all__ = ["files", "memory", "threads"]
