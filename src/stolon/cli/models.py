"""`stolon run`, `stolon compile` and `stolon inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import stolon
from stolon.api import tools
from stolon.cli import arrays
from stolon.cli.feeds import gather_feeds
from stolon.cli.options import Archive, AsJson, Files, LoadOptions, Shapes, Source, with_load_options
from stolon.cli.shapes import complete_shapes, parse_shapes
from stolon.cli.terminal import note, print_json, tensor_type
from stolon.core.errors import InputError


@with_load_options
def run_model(
    source: Source,
    options: LoadOptions,
    archive: Archive = None,
    files: Files = None,
    shapes: Shapes = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")
    ] = None,
) -> None:
    """Run a model once. If no inputs are given, they are generated."""
    with options.load(source) as model:
        results = model.run(gather_feeds(model, archive, files, shapes))
    for name, array in results.items():
        typer.echo(f"{name}: {tensor_type(array.dtype, array.shape)}")
        if output is None:
            typer.echo(np.array2string(array, threshold=64, edgeitems=2))
    if output is not None:
        arrays.write(output, results)
        note(f"wrote {output}")


@with_load_options
def compile_model(
    source: Source,
    options: LoadOptions,
    target: Annotated[
        str | None, typer.Option(help="The CPU to compile for, such as x86-64-v3.", show_default="this one")
    ] = None,
) -> None:
    """Fill the compile cache ahead of time, as in an image build."""
    if options.device != "cpu":
        raise InputError(f"only the cpu device compiles ahead of time, not {options.device!r}")
    tools.precompile(source, target=target, fallback=options.fallback)
    typer.echo(f"compiled {source} for {target or 'this CPU'}")


@with_load_options
def inspect_model(
    source: Source,
    options: LoadOptions,
    shapes: Shapes = None,
    as_json: AsJson = False,
    ir: Annotated[bool, typer.Option("--ir", help="Print the IR.")] = False,
    assembly: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Print the kernels of the ONNX nodes that match.")
    ] = None,
) -> None:
    """Show a model's inputs, outputs, memory and kernels, without running it."""
    if as_json + ir + (assembly is not None) > 1:
        raise InputError("give only one of --json, --ir and --assembly")
    if ir:
        typer.echo(tools.show_ir(source))
    elif assembly is not None:
        typer.echo(tools.show_assembly(source, assembly))
    else:
        with options.load(source) as model:
            _print_summary(model, shapes, as_json)


def _print_summary(model: stolon.Model, flags: Shapes, as_json: bool) -> None:
    given = parse_shapes(model, flags)
    shapes = complete_shapes(model, given) if given else {}
    for name, shape in shapes.items():
        if name not in given:
            note(f"assumed the shape {shape} for input {name!r}")
    summary = model.summary(shapes or None)

    sides = {"input": model.inputs, "output": model.outputs}
    if as_json:
        signature = {
            f"{side}s": [{"name": spec.name, "dtype": str(spec.dtype), "shape": spec.shape} for spec in specs]
            for side, specs in sides.items()
        }
        print_json(signature | asdict(summary))
    else:
        for side, specs in sides.items():
            for spec in specs:
                typer.echo(f"{side:<6} {spec.name}: {tensor_type(spec.dtype, spec.shape)}")
        typer.echo(f"\n{summary}")
