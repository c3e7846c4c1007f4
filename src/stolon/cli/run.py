"""`stolon run`."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import stolon
from stolon.cli import saving
from stolon.cli.batches import run_in_batches
from stolon.cli.feeds import InputOptions
from stolon.cli.options import LoadOptions, Source, with_option_groups
from stolon.cli.overwrites import check_outputs
from stolon.cli.terminal import note, tensor_type
from stolon.core.errors import InputError


@with_option_groups
def run_model(
    source: Source,
    inputs: InputOptions,
    options: LoadOptions,
    output: Annotated[
        Path | None, typer.Option("--output", "--out", "-o", metavar="FILE.npz", help="Save the outputs.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stream the input files, N rows at a time.")
    ] = None,
    whole: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An input that --batch-size must not split.")
    ] = None,
    profile: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Write a Perfetto trace.")] = None,
) -> None:
    """Run a model once, or over large files in batches. If no inputs are given, they are generated."""
    if batch_size and (inputs.shapes or not output or not inputs.has_files):
        raise InputError("--batch-size needs input files and -o FILE.npz, and takes no --shape")
    if whole and not batch_size:
        raise InputError("--whole needs --batch-size")
    results: Mapping[str, Any]
    with options.load(source) as model:
        check_outputs({"-o": output, "--profile": profile}, source, inputs.paths(model))
        if output and (port := next((port for port in model.outputs if port.containers), None)):
            raise InputError(f"a .npz file holds only tensors, but output {port.name!r} is {port}")
        profiled = stolon.profile(profile) if profile else nullcontext()
        if batch_size and output:
            with inputs.opened(model) as files, profiled:
                results = run_in_batches(model, files, batch_size, whole or (), output)
        else:
            feeds = inputs.feeds(model)
            with profiled:
                results = model.run(feeds)
                if output:
                    saving.write(output, results)
    for port in model.outputs:
        value = results[port.name]
        typer.echo(f"{port.name}: {port if port.containers else tensor_type(value.dtype, value.shape)}")
        if not output:
            with np.printoptions(threshold=64, edgeitems=2):
                typer.echo(str(value))
    if output:
        note(f"wrote {output}" + ", which is a .npz archive of named arrays" * (output.suffix == ".npy"))
