"""`stolon compile` and `stolon inspect`."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import stolon
from stolon.cache import Cache
from stolon.cli import tools
from stolon.cli.devices import describe_cpu
from stolon.cli.feeds import InputOptions
from stolon.cli.options import AsJson, Files, LoadOptions, Shapes, Source, with_option_groups
from stolon.cli.overwrites import check_outputs
from stolon.cli.shapes import assumed_shapes
from stolon.cli.stages import print_split
from stolon.cli.terminal import note, print_json, tensor_type
from stolon.core.dtypes import Array
from stolon.core.errors import InputError, StolonError
from stolon.observe import report
from stolon.system.cores import available_cores
from stolon.system.files import replacing, writing

REPORT_RUNS = 7


@with_option_groups
def compile_model(
    source: Source,
    options: LoadOptions,
    target: Annotated[
        str | None, typer.Option(help="The CPU to compile for, such as x86-64-v3.", show_default="this one")
    ] = None,
    archives: Annotated[
        list[Path] | None,
        typer.Option("--inputs", metavar="FILE.npz", help="One set of sample inputs. May be repeated."),
    ] = None,
    files: Files = None,
    shapes: Shapes = None,
) -> None:
    """Fill the compile cache ahead of time, as in an image build, also for any sample inputs."""
    if not options.uses_workers:
        placement, fallback, precision = options.placed(), options.fallback, options.precision
        tools.precompile(source, placement=placement, target=target, fallback=fallback, precision=precision)
    elif target is not None:
        raise InputError("each stage's worker compiles for its own processor, so give no --target")
    samples: Sequence[Path | None] = archives or [None] * bool(files or shapes)
    if samples or options.uses_workers:
        loaded = tools.load_for(source, target, options) if target else options.load(source)
        with loaded as model, _expecting_stalls():
            for archive in samples:
                model.run(InputOptions(archive=archive, files=files, shapes=shapes).feeds(model))
    cache = Cache().info()  # compiling goes on quietly without one that it cannot write
    if options.cluster is None and not (cache.entries and os.access(cache.folder, os.W_OK)):
        raise StolonError(f"cannot fill the cache at {cache.folder}: set STOLON_CACHE_DIR to another folder")
    typer.echo(
        f"compiled {source} for {target or 'this CPU'}" + f" and {options.device}" * (options.device != "cpu")
    )


@contextmanager
def _expecting_stalls() -> Iterator[None]:
    log = logging.getLogger("stolon")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


@with_option_groups
def inspect_model(
    source: Source,
    inputs: InputOptions,
    options: LoadOptions,
    as_json: AsJson = False,
    ir: Annotated[bool, typer.Option("--ir", help="Print the IR.")] = False,
    launches: Annotated[bool, typer.Option("--launches", help="Print the steps and their kernels.")] = False,
    assembly: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Print the kernels of the ONNX nodes that match.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run the model, and draw its memory and kernel times.")
    ] = None,
) -> None:
    """Show a model's inputs, outputs, memory and kernels, or its --stages. Only --html runs it."""
    if as_json + ir + launches + (assembly is not None) + (html is not None) > 1:
        raise InputError("give only one of --json, --ir, --launches, --assembly and --html")
    if html is None and inputs.has_files:
        raise InputError("only --html reads inputs; give their shapes with --shape")
    if options.uses_workers:
        if ir or launches or assembly is not None or html is not None:
            raise InputError("--ir, --launches, --assembly and --html show the whole model, with no stages")
        print_split(source, options, inputs.shapes, as_json)
    elif ir:
        typer.echo(tools.show_ir(source))
    elif launches:
        typer.echo(tools.show_launches(source, options.placed(), options.precision))
    elif assembly is not None:
        typer.echo(tools.show_assembly(source, assembly, options.placed(), options.precision))
    elif html is not None:
        with options.load(source) as model:
            check_outputs({"--html": html}, source, inputs.paths(model))
            page = _report(model, Path(source).name, inputs.feeds(model), options)
        with replacing(html) as temporary, writing(html):
            temporary.write_text(page, "utf-8", errors="backslashreplace")
        note(f"wrote {html}")
    else:
        with options.load(source) as model:
            _print_summary(model, inputs.shapes, as_json)


def _report(model: stolon.Model, title: str, feeds: dict[str, Array], options: LoadOptions) -> str:
    kernels = tools.time_kernels(model, feeds, REPORT_RUNS)
    arenas, summary = tools.memory_plans(model), model.summary()
    setup = {
        "Inputs": [f"{name}: {tensor_type(array.dtype, array.shape)}" for name, array in feeds.items()],
        "Machine": [describe_cpu()],
        "Timing": [f"median of {REPORT_RUNS} runs; threads: {options.threads or available_cores()}"],
        "In NumPy, not timed": summary.host_ops,
    }
    return report.page(title, setup, summary.weight_bytes, arenas, kernels)


def _print_summary(model: stolon.Model, flags: Shapes, as_json: bool) -> None:
    summary = model.summary(assumed_shapes(model.inputs, flags) or None)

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
                typer.echo(f"{side:<6} {spec.name}: {spec}")
        typer.echo(f"\n{summary}")
