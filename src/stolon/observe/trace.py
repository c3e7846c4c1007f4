"""What a profile collects, as Chrome trace events, which Perfetto opens."""

import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TextIO

SPARE_ROWS = 1 << 30  # above any thread's number


class Trace:
    """Prints as a summary of each model's runs. Times are given in nanoseconds of the performance counter."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self.origin = time.perf_counter_ns()
        self.before_end: list[Callable[[], None]] = []  # these fetch the events of other processes
        self._threads: dict[int, str] = {}

    def span(self, category: str, name: str, start: int, end: int | None = None, **details: Any) -> None:
        duration = ((time.perf_counter_ns() if end is None else end) - start) / 1000
        self._add({"ph": "X", "cat": category, "name": name, "dur": duration, "args": details}, start)

    def span_beside(self, lane: int, category: str, name: str, start: int, **details: Any) -> None:
        """For work that no thread of ours does. It gets its own row, since spans in a row must nest."""
        self._threads[row := SPARE_ROWS + lane] = name
        duration, when = (time.perf_counter_ns() - start) / 1000, (start - self.origin) / 1000
        event = {"ph": "X", "cat": category, "name": name, "dur": duration, "args": details}
        self.events.append(event | {"ts": when, "pid": os.getpid(), "tid": row})

    def count(self, name: str, **values: int) -> None:
        self._add({"ph": "C", "name": name, "args": values}, time.perf_counter_ns())

    def merge(self, process: str, events: list[dict[str, Any]], origin: int) -> None:
        """Add `all_events` of another process's trace, which began at `origin` on this one's clock."""
        taken = {os.getpid(), *(event["pid"] for event in self.events)}
        pid = events[0]["pid"] if events and events[0]["pid"] not in taken else max(taken) + 1
        shift = (origin - self.origin) / 1000
        self.events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}})
        self.events += [x | {"pid": pid} | ({"ts": x["ts"] + shift} if "ts" in x else {}) for x in events]

    def write(self, file: TextIO) -> None:
        json.dump({"traceEvents": self.all_events(), "otherData": {"summary": str(self)}}, file)

    def all_events(self) -> list[dict[str, Any]]:
        names = [
            {"ph": "M", "name": "thread_name", "pid": os.getpid(), "tid": thread, "args": {"name": name}}
            for thread, name in self._threads.copy().items()
        ]
        return names + self.events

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
            bound = "data" if sum(spent["wait"][1:]) > computing / 4 else "compute"
            lines.append(f"{line}; bound by {bound}")
        return "\n".join(lines) or "no model ran"

    def _add(self, event: dict[str, Any], when: int) -> None:
        thread = threading.get_native_id()
        self._threads[thread] = threading.current_thread().name
        self.events.append(event | {"ts": (when - self.origin) / 1000, "pid": os.getpid(), "tid": thread})
