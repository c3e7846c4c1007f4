"""Calls into Windows. pywin32 would be a large dependency, and slow to import, for some thirty functions."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_void_p
from functools import cache
from typing import Any

KERNEL32 = ctypes.WinDLL("kernel32")
ADVAPI32 = ctypes.WinDLL("advapi32")

_INVALID_HANDLE = c_void_p(-1).value


def attempt(name: str, *arguments: object, library: ctypes.CDLL = KERNEL32) -> int:
    """For a function whose result is 32 bits wide."""
    return int(_function(library, name, c_int, len(arguments))(*arguments))


def call(name: str, *arguments: object, library: ctypes.CDLL = KERNEL32) -> None:
    """For one that returns false when it fails."""
    if not attempt(name, *arguments, library=library):
        raise last_error()


def obtain(name: str, *arguments: object) -> int:
    """For one that returns a handle or an address."""
    result = _function(KERNEL32, name, c_void_p, len(arguments))(*arguments)
    if result in (None, _INVALID_HANDLE):
        raise last_error()
    return int(result)


def last_error() -> OSError:
    return ctypes.WinError(ctypes.get_last_error())


@cache
def _function(library: ctypes.CDLL, name: str, result: type, arity: int) -> Callable[..., Any]:
    """Every argument takes a 64-bit slot, whether it is a number, a handle, a pointer or a wide string."""
    return ctypes.WINFUNCTYPE(result, *[c_void_p] * arity, use_last_error=True)((name, library))
