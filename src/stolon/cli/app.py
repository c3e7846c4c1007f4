"""The list of commands, and the one place where an error becomes a message and an exit status."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from stolon.cli import cache
from stolon.cli.bench import bench
from stolon.cli.demo import demo
from stolon.cli.devices import list_devices
from stolon.cli.language.generate import generate
from stolon.cli.language.serve import serve_model
from stolon.cli.models import compile_model, inspect_model
from stolon.cli.run import run_model
from stolon.cli.terminal import note
from stolon.cli.training.command import train_model
from stolon.core.errors import StolonError

app = typer.Typer(
    help="Compile, run, inspect, time and train ONNX models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",  # so a bracket in a help text needs a backslash
)
app.command("demo")(demo)
app.command("run")(run_model)
app.command("generate")(generate)
app.command("serve")(serve_model)
app.command("compile")(compile_model)
app.command("inspect")(inspect_model)
app.command("bench")(bench)
app.command("train")(train_model)
app.command("devices")(list_devices)
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # slow to import

        typer.echo(f"stolon {version('stolon')}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: note(f"warning: {message}")
        try:
            app(arguments, prog_name="stolon")
        except (StolonError, OSError, MemoryError) as error:
            note(f"error: {str(error) or type(error).__name__}")
            sys.exit(1)
