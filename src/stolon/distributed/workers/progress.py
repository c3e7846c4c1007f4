"""Tells a worker that is deadlocked from one that is busy."""

import sys
import threading
import time

from stolon.cache import locks
from stolon.system.threads import cpu_time_ns

BUSY_SECONDS = 0.01  # of the process's CPU time between two looks, which heartbeats alone never take


class Progress:
    """A context for work that should never sleep for long, as a wait for a peer may."""

    def __init__(self) -> None:
        self._working: dict[int, int | None] = {}  # by thread, its CPU time at the last look
        self._process_time = 0.0
        self._lock = threading.Lock()  # the clock of a thread that has ended must not be asked for

    def __enter__(self) -> None:
        with self._lock:
            self._working[threading.get_ident()] = None

    def __exit__(self, *_: object) -> None:
        with self._lock:
            del self._working[threading.get_ident()]

    def stuck_at(self) -> str | None:
        """Where the work sleeps, if there is some and none of it has run since the last call."""
        with self._lock:
            before, earlier, self._process_time = self._working, self._process_time, time.process_time()
            self._working = {x: cpu_time_ns(x) for x in before}
            if not before or self._working != before or self._process_time - earlier > BUSY_SECONDS:
                return None
            frames = [frame for thread, frame in sys._current_frames().items() if thread in before]
        if any(frame.f_globals is vars(locks) for frame in frames):  # another process compiles this model
            return None
        return f"{frames[0].f_code.co_qualname} ({frames[0].f_code.co_filename}:{frames[0].f_lineno})"
