"""Splits a language model between its layers. Each worker compiles its own span of the model's graph."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from io import FileIO
from itertools import pairwise

import numpy as np

from stolon.core.dims import Dim, evaluate, product, symbols_in
from stolon.distributed.partition.costs import seconds_of
from stolon.distributed.partition.cuts import choose_cuts
from stolon.distributed.partition.step_costs import MESSAGE_SECONDS, StepCosts
from stolon.frontend.model_file import ModelFile
from stolon.frontend.one_token import lower_one_token
from stolon.ir.graph import Value
from stolon.passes.decoding.paging import paged_decoder
from stolon.passes.decoding.stages import DecoderSteps
from stolon.passes.pipeline import simplified
from stolon.program.decoding import HELD, Decoding, need, paged_signature
from stolon.program.stages import OWNER, Edge, File, Split, Stage
from stolon.storage.source import Source
from stolon.system.file_io import chunks

TYPICAL_SIZE = 8  # of a pass's tokens, sequences and pages


def partition_decoder(source: Source, decoding: Decoding, count: int, memory_limit: int | None) -> Split:
    """It may raise `Unbatchable`."""
    model = ModelFile(source)
    model.open_weights()
    paged = paged_decoder(simplified(lower_one_token(model, decoding)))
    steps, whole = DecoderSteps(paged.graph), paged_signature(model.signature(), paged.vocabulary_size)
    whole, costs = replace(whole, inputs=(*whole.inputs, HELD)), _costs(steps)
    most = np.isfinite(costs.cut_seconds).sum() - 1
    need(count <= most, f"its layers make at most {most} stages")
    spans = [range(*ends) for ends in pairwise(choose_cuts(costs, count, memory_limit))]
    routes = [(port, OWNER, stage) for stage in range(count) for port in whole.inputs]
    for stage, span in enumerate(spans):
        for value in steps.taken(span):
            maker = next(number for number, each in enumerate(spans) if steps.made[value] in each)
            routes.append((steps.port(value), maker, stage))
    routes += [(steps.port(logits), count - 1, OWNER) for logits in steps.given(spans[-1])]
    stages = (
        Stage(
            index=index,
            nodes=len({steps.nodes[step].origin for step in span}),
            first_node=steps.nodes[span[0]].origin.name,
            last_node=steps.nodes[span[-1]].origin.name,
            weight_bytes=sum(size for size, users in costs.weights if any(x in span for x in users)),
            seconds=costs.seconds[span].sum(),
            bytes_in=sum(map(_nbytes, steps.taken(span))),
            bytes_out=sum(map(_nbytes, steps.given(span))),
            node_names=lambda: iter(()),
            files=lambda: _files(source),
            decoding=decoding._replace(span=(span.start, span.stop)),
            page_bytes=steps.layers(span)[1],
        )
        for index, span in enumerate(spans)
    )
    edges = (Edge(i, port.name, sender, reader, port) for i, (port, sender, reader) in enumerate(routes))
    return Split(whole, tuple(stages), tuple(edges))


def _costs(steps: DecoderSteps) -> StepCosts:
    """A cut may lie only between two layers' uses of the cache, and there only where least would cross it."""
    live = np.zeros(len(steps.nodes) + 2)
    for value, last in steps.last_read.items():
        live[steps.made[value] + 1] += _nbytes(value)
        live[last + 1] -= _nbytes(value)
    live, uses = live.cumsum()[:-1], defaultdict(list)
    for step, node in enumerate(steps.nodes):
        if layer := node.attrs.get("layer"):
            uses[layer].append(step)
    cut_seconds, reach = np.full(len(live), np.inf), 0
    for own, following in pairwise([*uses.values(), [len(steps.nodes) - 1]]):
        reach = max(reach, own[-1])  # a later layer may read this one's cache
        if len(gap := live[reach + 1 : following[0] + 1]):
            cut_seconds[reach + 1 + np.flatnonzero(gap == gap.min())] = MESSAGE_SECONDS
    cut_seconds[[0, -1]] = 0
    seconds = np.array([seconds_of(node, _measure) for node in steps.nodes], float)
    return StepCosts(seconds, cut_seconds, live, _weights(steps))


def _weights(steps: DecoderSteps) -> list[tuple[int, list[int]]]:
    behind: dict[Value, set[Value]] = {}
    users = defaultdict(list)
    for node in steps.graph.nodes:
        used = {node.output} if node.op == "constant" else set[Value]()
        used.update(*(behind.get(x, ()) for x in node.inputs))
        if node.output in steps.made:
            for weight in used:
                users[weight].append(steps.made[node.output])
        else:
            behind[node.output] = used
    return [(_nbytes(weight), found) for weight, found in users.items()]


def _measure(size: Dim) -> int:
    return evaluate(size, dict.fromkeys(symbols_in(size), TYPICAL_SIZE))


def _nbytes(value: Value) -> int:
    return _measure(product(value.shape)) * value.dtype.itemsize


def _files(source: Source) -> Iterator[File]:
    for name, file in {"": source.content, **source.weight_files}.items():
        yield name, chunks(file.fileno()) if isinstance(file, FileIO) else iter([memoryview(file)])
