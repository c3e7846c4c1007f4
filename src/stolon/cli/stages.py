"""`stolon inspect --stages`: how a model is split. It starts no worker and compiles no kernel."""

from contextlib import closing

import typer

from stolon.cli.options import LoadOptions, Shapes
from stolon.cli.shapes import assumed_shapes
from stolon.cli.terminal import print_json, print_table
from stolon.core.sizes import format_size, parse_size
from stolon.loading.sources import open_source
from stolon.program.stages import OWNER, Split
from stolon.runtime.calls.feeds import check_shapes


def print_split(model: str, options: LoadOptions, flags: Shapes, as_json: bool) -> None:
    from stolon.distributed.partition.split import partition
    from stolon.frontend.model_file import ModelFile

    limit = None if options.memory_limit is None else parse_size(options.memory_limit, "memory_limit")
    with closing(open_source(model)) as source:
        inputs = ModelFile(source).signature().inputs
        if shapes := assumed_shapes(inputs, flags):
            check_shapes(inputs, (shapes[port.name] for port in inputs))
        split = partition(source, options.stages, limit, shapes)
    total = sum(stage.seconds for stage in split.stages)
    time_shares = [stage.seconds / total if total else 1 / len(split.stages) for stage in split.stages]
    (_print_json if as_json else _print_text)(split, time_shares)


def _print_json(split: Split, time_shares: list[float]) -> None:
    fields = "nodes", "first_node", "last_node", "weight_bytes", "bytes_in", "bytes_out"
    stages = [
        {field: getattr(stage, field) for field in fields} | {"time_share": round(share, 4)}
        for stage, share in zip(split.stages, time_shares, strict=True)
    ]
    edges = [
        {"name": edge.name, "source": _end(edge.source), "destination": _end(edge.destination)}
        for edge in split.edges
    ]
    print_json({"stages": stages, "edges": edges})


def _print_text(split: Split, time_shares: list[float]) -> None:
    rows = []
    for stage, share in zip(split.stages, time_shares, strict=True):
        sizes = map(format_size, (stage.weight_bytes, stage.bytes_in, stage.bytes_out))
        rows.append([str(stage.index), str(stage.nodes), f"{share:.0%}", *sizes])
    print_table(["stage", "nodes", "time", "weights", "receives", "sends"], rows)
    for stage in split.stages:
        typer.echo(f"stage {stage.index}: from {stage.first_node} to {stage.last_node}")
        for edge in split.edges:
            if edge.source == stage.index and edge.destination != OWNER:
                typer.echo(f"  sends {edge.name} to stage {edge.destination}")


def _end(stage: int) -> int | str:
    return "owner" if stage == OWNER else stage
