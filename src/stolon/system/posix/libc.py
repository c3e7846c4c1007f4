"""The C library."""

import ctypes

LIBC = ctypes.CDLL(None, use_errno=True)
