"""The flight recorder: the last few things that happened, to explain a failure. It holds no tensor values."""

import time
from collections import deque
from collections.abc import Mapping

from stolon.core.errors import StolonError

CAPACITY = 128
SHOWN = 16


class FlightRecorder:
    def __init__(self) -> None:
        self.events: deque[tuple[float, str, str]] = deque(maxlen=CAPACITY)

    def record(self, who: str, what: str) -> None:
        self.events.append((time.perf_counter(), who, what))

    def explain(self, error: StolonError, sections: Mapping[str, list[str]]) -> None:
        """Add a report to an error, which shows in its traceback. Outer callers add their own sections."""
        now = time.perf_counter()
        events = list(self.events.copy())[-SHOWN:]
        recent = [f"{when - now:+9.3f} s  {who}: {what}" for when, who, what in events]
        for title, lines in {**sections, "recent events": recent}.items():
            if lines and f"{title}:" not in error.report.splitlines():
                error.add_note(section := "\n  ".join([f"{title}:", *lines]))
                error.report += f"{section}\n"
