"""The system's functions that generated code calls by name, and where the linker finds them."""

import ctypes
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class SystemCalls(NamedTuple):
    lock: str  # (mutex)
    unlock: str  # (mutex)
    sleep: str  # (condition, mutex). Windows takes a timeout and flags too
    wake_all: str  # (condition)
    yield_core: str  # ()
    read_clock: str  # (clock, timespec). On Windows (ticks)
    read_at: str  # (descriptor, address, size, offset). On Windows (handle, address, size, moved, overlapped)
    write_at: str
    clock: int = 0  # one that counts nanoseconds and never steps
    prefetch: str | None = None  # (descriptor, offset, size, WILL_NEED)


WILL_NEED = 3
_POSIX = (
    *("pthread_mutex_lock", "pthread_mutex_unlock", "pthread_cond_wait", "pthread_cond_broadcast"),
    *("sched_yield", "clock_gettime", "pread", "pwrite"),
)
CALLS = {
    "linux": SystemCalls(*_POSIX, clock=1, prefetch="posix_fadvise"),  # CLOCK_MONOTONIC
    "darwin": SystemCalls(*_POSIX, clock=8),  # CLOCK_UPTIME_RAW
    "windows": SystemCalls(
        *("AcquireSRWLockExclusive", "ReleaseSRWLockExclusive", "SleepConditionVariableSRW"),
        *("WakeAllConditionVariable", "SwitchToThread", "QueryPerformanceCounter", "ReadFile", "WriteFile"),
    ),
}
HOST_CALLS = CALLS["windows" if sys.platform == "win32" else sys.platform]


def imports_of(objects: Iterable[bytes]) -> dict[str, int] | None:
    """The addresses of the system's functions that ELF objects call, or None if the linker can find them.

    On Windows it would search every library in the process. Several of those have a `pow` of their own, and
    an older C runtime has its own table of descriptors.
    """
    if sys.platform != "win32":
        return None
    libraries = [ctypes.CDLL(name) for name in ("ntdll", "kernel32", "vcruntime140", "ucrtbase")]  # last wins
    names = {name for image in objects for name in undefined_symbols(image)}
    found = ((name, getattr(library, name, None)) for library in libraries for name in names)
    return {name: ctypes.cast(x, ctypes.c_void_p).value or 0 for name, x in found if x}


def undefined_symbols(elf: bytes) -> Iterator[str]:
    start, count = struct.unpack_from("<40xQ12xH", elf)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", elf[start : start + 64 * count]))
    for kind, offset, size, strings in sections:
        if kind == 2:  # the table of symbols
            for name, section in struct.iter_unpack("<I2xH16x", elf[offset : offset + size]):
                if name and not section:
                    first = sections[strings][1] + name
                    yield elf[first : elf.index(0, first)].decode()
