"""What the commands print. Results go to standard output, and all else to standard error."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Column, Table

from stolon.core.dtypes import DType


def note(message: str) -> None:
    typer.echo(message, err=True)


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a label and its figures on each row."""
    label, *figures = headers
    table = Table(label, *(Column(header, justify="right") for header in figures), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    Console(markup=False).print(table)


@contextmanager
def progress(unit: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar. Where there is no terminal, only its last state is printed."""
    columns = BarColumn(), MofNCompleteColumn(), unit, TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(unit, total=total))


def tensor_type(dtype: DType, shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{3 if seconds < 1e-3 else 1}f} ms"
