"""Shows a long compilation's progress on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

PATIENCE_SECONDS = 0.5


@contextmanager
def compile_progress(model: str) -> Iterator[Callable[[str, float], None]]:
    """Yields a function that takes a stage and the fraction of it that is done."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda stage, done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task, show_from = bar.add_task("", total=1), time.perf_counter() + PATIENCE_SECONDS

    def report(stage: str, done: float) -> None:
        bar.update(task, description=f"{Path(model).name}: {stage}", completed=done)
        if not bar.live.is_started and time.perf_counter() > show_from:
            shown.enter_context(bar)

    with ExitStack() as shown:
        yield report
