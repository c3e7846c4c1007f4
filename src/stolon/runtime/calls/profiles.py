"""Taking a profile of all that runs in this process and its stages."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from stolon.backends.cpu.device import cpu
from stolon.core.errors import InputError
from stolon.observe.trace import Trace
from stolon.system.files import as_path, writing


@contextmanager
def profile(path: str | os.PathLike[str]) -> Iterator[Trace]:
    """Write a Perfetto trace of all that runs meanwhile, and print a summary on standard error."""
    with ExitStack() as afterwards, tracing() as trace:
        afterwards.callback(_report, trace, open_trace_file(path))
        yield trace


def _report(trace: Trace, file: TextIO) -> None:
    with writing(Path(file.name)), file:
        trace.write(file)
    print(trace, file=sys.stderr)


@contextmanager
def tracing() -> Iterator[Trace]:
    host, trace = cpu(), Trace()
    if host.trace is not None:
        raise InputError("a profile is already being taken")
    try:
        host.trace = trace
        yield trace
    finally:
        host.trace = None
        gather(trace)


def gather(trace: Trace) -> None:
    """Add what the workers of stages have recorded so far."""
    while trace.before_end:
        trace.before_end.pop(0)()


def open_trace_file(path: str | os.PathLike[str]) -> TextIO:
    """Open it before the work, so as not to fail after it."""
    try:
        return as_path("a trace's file", path).open("w")
    except OSError as error:
        raise InputError(f"cannot write the trace to {path}: {error.strerror}") from error
