"""A program that prints each kind of GPU, of those that it is given, that this machine has."""

import sys
from contextlib import suppress

from stolon.backends.discovery import drivers
from stolon.core.errors import DeviceError

if __name__ == "__main__":
    for kind in sys.argv[1:]:
        with suppress(DeviceError):
            drivers(kind)
            print(kind, flush=True)  # the next driver may crash
