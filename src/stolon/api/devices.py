"""Finding devices, and profiling them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from stolon.backends.cpu.device import Device, cpu
from stolon.core.errors import DeviceError, InputError
from stolon.observe.trace import Trace

DeviceLike: TypeAlias = str | Device


def devices() -> list[Device]:
    return [cpu()]


def device(name: DeviceLike = "cpu") -> Device:
    for candidate in devices():
        if name in (candidate, candidate.name):
            return candidate
    raise DeviceError(f"there is no device {name!r}; the only one is 'cpu'")


@contextmanager
def profile(path: str | os.PathLike[str]) -> Iterator[Trace]:
    """Write a Perfetto trace of all that runs meanwhile, and print a summary on standard error."""
    try:
        file = Path(path).open("w")  # noqa: SIM115  (now, rather than fail after the work)
    except OSError as error:
        raise InputError(f"cannot write the trace to {path}: {error.strerror}") from error
    with file, tracing() as trace:
        try:
            yield trace
        finally:
            trace.write(file)
            print(trace, file=sys.stderr)


@contextmanager
def tracing() -> Iterator[Trace]:
    if cpu().trace is not None:
        raise InputError("a profile is already being taken")
    cpu().trace = trace = Trace()
    try:
        yield trace
    finally:
        cpu().trace = None
