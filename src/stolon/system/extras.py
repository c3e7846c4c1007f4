"""What to tell a user who lacks an optional package."""

import shlex
import sys


def pip_install(*requirements: str) -> str:
    """The command that adds these to this Python.

    A bare `pip` may be another environment's, which would look for `stolon[extra]` on PyPI, where it is not.
    """
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
