"""What to tell a user who lacks an optional package."""

import shlex
import sys


def pip_install(*requirements: str) -> str:
    """The command that adds these to this Python.

    A bare `pip` may be another environment's, which would look for `stolon[extra]` on PyPI, where it is not.
    """
    command = [sys.executable, "-m", "pip", "install", *requirements]
    if sys.platform == "win32":  # whose shells take no single quotes
        import subprocess

        return subprocess.list2cmdline(command)
    return shlex.join(command)
