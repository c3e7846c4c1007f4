"""`stolon bench`."""

import math
from typing import Annotated

import typer

from stolon.cli.feeds import InputOptions
from stolon.cli.options import AsJson, LoadOptions, Source, with_option_groups
from stolon.cli.terminal import milliseconds, note, print_json, print_table
from stolon.cli.timing.engine import TimingJob
from stolon.cli.timing.race import ROUNDS, parse_peers, race, relative_error, speedup, started
from stolon.core.errors import InputError
from stolon.core.sizes import format_size
from stolon.loading.sources import local_file
from stolon.system.cores import available_cores

TOLERANCE = 1e-3


@with_option_groups
def bench(
    source: Source,
    inputs: InputOptions,
    options: LoadOptions,
    against: Annotated[str, typer.Option(metavar="onnxruntime,openvino", help="Other engines to time.")] = "",
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each engine takes.")] = ROUNDS,
    as_json: AsJson = False,
) -> None:
    """Time a model, alone or against other engines, each in its own process."""
    peers = parse_peers(against)
    if peers and options.device != "cpu":
        raise InputError(f"--against compares engines on the cpu device, not on {options.device!r}")
    if peers and options.uses_workers:
        raise InputError("--against compares engines in one process each, so it takes no stages")
    with options.load(source) as model:
        feeds = inputs.feeds(model)

    # Engines count cores differently, so each is told.
    threads = options.threads or available_cores()
    keywords = options.keywords() | ({} if options.uses_workers else {"threads": threads})
    job = TimingJob(str(local_file(source)) if peers else source, feeds, keywords)
    if options.uses_workers:
        note("the latency is that of one run through all stages, and the peak memory leaves out the workers")
    with started(["stolon", *peers], job) as engines:
        errors = {peer: relative_error(engines["stolon"].outputs, engines[peer].outputs) for peer in peers}
        for peer, error in errors.items():
            if error > TOLERANCE:
                note(f"warning: the outputs differ from {peer}'s, by a relative L2 error of {error:.1e}")
        timings = race(engines, rounds)
    speedups = {peer: speedup(timings["stolon"], timings[peer]) for peer in peers}

    if as_json:
        figures = {name: timing.as_json() for name, timing in timings.items()}
        for peer, error in errors.items():
            figures[peer] |= {"speedup": speedups[peer], "error": error if math.isfinite(error) else None}
        print_json({"model": source, "threads": threads, "engines": figures})
        return
    headers = [f"Engine (threads: {threads})", "Latency", "Peak memory"]
    rows = {
        name: [name, milliseconds(each.latency), format_size(each.peak_bytes)]
        for name, each in timings.items()
    }
    if peers:
        headers += ["Stolon's speed", "L2 error"]
    for peer in peers:
        rows[peer] += [f"{speedups[peer]:.2f}x", f"{errors[peer]:.1e}"]
    print_table(headers, rows.values())
