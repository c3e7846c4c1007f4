"""What `enable_profiling` starts, and `end_profiling` writes."""

import json
import os
import time
import weakref
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from stolon.backends.cpu.device import cpu
from stolon.core.errors import InputError
from stolon.observe.trace import Trace
from stolon.runtime.calls.profiles import gather, open_trace_file, tracing
from stolon.system.files import writing
from stolon.system.finalisers import finalise


class _Recording:
    """A process has one trace, so its sessions share it. It ends when the last of them lets go."""

    def __init__(self) -> None:
        ending = ExitStack()
        self.trace = ending.enter_context(tracing())
        finalise(self, ending.close)
        _RECORDINGS[self.trace] = self


_RECORDINGS: weakref.WeakValueDictionary[Trace | None, _Recording] = weakref.WeakValueDictionary()


class Profile:
    """The events from its start to its end, as a JSON list in a file that is named as onnxruntime's are."""

    def __init__(self, prefix: str) -> None:
        self._recording = _RECORDINGS.get(cpu().trace) or _Recording()
        self._start = (time.perf_counter_ns() - self._recording.trace.origin) / 1000
        self._path, self._process = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json", os.getpid()
        try:
            self._file = open_trace_file(self._path)
        except InputError:
            del self._recording  # or the error's traceback would keep the trace going
            raise

    def end(self) -> str:
        trace, start = self._recording.trace, self._start
        del self._recording
        with writing(Path(self._path)), self._file as file:
            if os.getpid() == self._process:  # a forked child would write into its parent's file
                gather(trace)
                json.dump([event for event in trace.all_events() if event.get("ts", start) >= start], file)
        return self._path
