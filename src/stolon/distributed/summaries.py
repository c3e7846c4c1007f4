"""A staged model's summary, from those of its workers."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from stolon.core.errors import InputError
from stolon.core.ports import Port
from stolon.core.sizes import format_size
from stolon.distributed.workers.remote import Remote
from stolon.program.stages import OWNER, Split, Stage
from stolon.runtime.calls.summary import Summary

Shape: TypeAlias = tuple[int | None, ...] | None


def summarise_stages(
    split: Split, workers: Sequence[Remote], fed: Mapping[str, tuple[int, ...]], specialise: bool
) -> Summary:
    """Each stage is asked about the shapes that the earlier ones give it."""
    shapes: dict[tuple[int, str], Shape] = {(OWNER, name): shape for name, shape in fed.items()}
    parts = []
    for worker in workers:
        incoming = [edge for edge in split.edges if edge.destination == worker.stage]
        given = {x.name: shapes[x.source, x.name] for x in incoming if (x.source, x.name) in shapes}
        part, is_certain = _ask(worker, given, specialise)
        for edge in split.edges:
            if edge.source == worker.stage:
                shape = part.output_shapes[edge.name] if is_certain else _declared(edge.port)
                shapes[edge.source, edge.name] = None if shape is None else tuple(shape)
        parts.append(part)
    outputs = {x.name: shapes[x.source, x.name] for x in split.edges if x.destination == OWNER}
    return Summary(
        weight_bytes=sum(part.weight_bytes for part in parts),
        workspace_bytes=sum(part.workspace_bytes for part in parts),
        workspace_lower_bound=sum(part.workspace_lower_bound for part in parts),
        min_memory_bytes=max(part.min_memory_bytes for part in parts),
        kernels=sum(part.kernels for part in parts),
        copies=sum(part.copies for part in parts),
        host_ops=sorted({name for part in parts for name in part.host_ops}),
        fallback_ops=sorted({name for part in parts for name in part.fallback_ops}),
        stages=[_entry(stage, part) for stage, part in zip(split.stages, parts, strict=True)],
        output_shapes={port.name: outputs[port.name] for port in split.signature.outputs},
        fitting=[f"stage {index}: {text}" for index, part in enumerate(parts) for text in part.fitting],
    )


def _ask(worker: Remote, given: Mapping[str, Shape], specialise: bool) -> tuple[Summary, bool]:
    """Also whether it is about the true shapes. A size that depends on data is taken as 1."""
    is_certain = all(shape is not None and None not in shape for shape in given.values())
    guessed = {
        name: [1 if x is None else x for x in shape] for name, shape in given.items() if shape is not None
    }
    try:
        fields = worker.ask("summary", shapes=guessed, specialise=specialise and is_certain).result()
    except InputError:
        if specialise and is_certain:
            raise
        fields, is_certain = worker.ask("summary", shapes={}, specialise=False).result(), False
    return Summary(**fields), is_certain


def _declared(port: Port) -> Shape:
    return None if port.shape is None else tuple(x if isinstance(x, int) else None for x in port.shape)


def _entry(stage: Stage, part: Summary) -> str:
    facts = [
        f"{part.stages[0]}, from {stage.first_node} to {stage.last_node}",
        f"weights {format_size(part.weight_bytes)} ({part.weight_bytes} bytes)",
        f"least memory {format_size(part.min_memory_bytes)}",
        *([f"under the limit: {', '.join(part.fitting)}"] if part.fitting else ()),
    ]
    return "; ".join(facts)
