"""What a profile collects, as Chrome trace events, which Perfetto opens."""

import json
import os
import threading
import time
from collections import defaultdict
from typing import Any, TextIO


class Trace:
    """Prints as a summary of each model's runs. Times are given in nanoseconds of the monotonic clock."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._origin = time.monotonic_ns()
        self._threads: dict[int, str] = {}

    def span(self, category: str, name: str, start: int, end: int | None = None, **details: Any) -> None:
        duration = ((time.monotonic_ns() if end is None else end) - start) / 1000
        self._add({"ph": "X", "cat": category, "name": name, "dur": duration, "args": details}, start)

    def count(self, name: str, **values: int) -> None:
        self._add({"ph": "C", "name": name, "args": values}, time.monotonic_ns())

    def write(self, file: TextIO) -> None:
        names = [
            {"ph": "M", "name": "thread_name", "pid": os.getpid(), "tid": thread, "args": {"name": name}}
            for thread, name in self._threads.copy().items()
        ]
        json.dump({"traceEvents": names + self.events, "otherData": {"summary": str(self)}}, file)

    def __str__(self) -> str:
        milliseconds: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for event in list(self.events):
            if event.get("cat") in ("run", "wait"):
                milliseconds[event["args"]["model"]][event["cat"]].append(event["dur"] / 1000)
        lines = []
        for model, spent in milliseconds.items():
            runs, computing, waiting = len(spent["run"]), sum(spent["run"]), sum(spent["wait"])
            line = f"{model}: {runs} runs in {computing:.1f} ms, {computing / max(runs, 1):.2f} ms each"
            line += f"; {waiting:.1f} ms waiting for data" if spent["wait"] else ""
            # Once the queue is primed, a producer that keeps up leaves next to no wait.
            lines.append(
                f"{line}; bound by {'data' if sum(spent['wait'][1:]) > computing / 4 else 'compute'}"
            )
        return "\n".join(lines) or "no model ran"

    def _add(self, event: dict[str, Any], when: int) -> None:
        thread = threading.get_native_id()
        self._threads[thread] = threading.current_thread().name
        self.events.append(event | {"ts": (when - self._origin) / 1000, "pid": os.getpid(), "tid": thread})
