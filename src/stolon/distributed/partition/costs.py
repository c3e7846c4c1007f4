"""How long one core takes over a primitive. Only the ratios matter to a split, so one typical core serves."""

import math
from collections.abc import Callable
from typing import TypeAlias

from stolon.core.dims import Dim, product
from stolon.ir.graph import Node, Value
from stolon.ir.primitive import Kind

Measure: TypeAlias = Callable[[Dim], int]  # a size in the run that is planned for

FLOPS = 80e9
WEIGHT_BYTES_PER_SECOND = 12e9
MAPPED_PER_SECOND = 15e9  # elements. Most such work is fused, and touches no memory of its own
GATHERED_PER_SECOND = 3e9
HOST_ELEMENTS_PER_SECOND = 2e8
HOST_CALL_SECONDS = 20e-6
WINOGRAD_GAIN = 1.8
WALKS_PER_SECOND = 2e8  # each of one row through one tree

MATMULS = ("dot", "packed_dot", "conv")
HEAVY_OPS = (*MATMULS, "pool", "recur")  # the work around these fuses into them


def seconds_of(node: Node, measure: Measure) -> float:
    def elements(value: Value) -> int:
        return measure(product(value.shape))

    kind, written = node.primitive.kind, sum(map(elements, node.outputs))
    if kind in (Kind.SOURCE, Kind.VIEW):
        return 0
    if kind is Kind.ELEMENTWISE:
        return written / MAPPED_PER_SECOND
    if kind is Kind.HOST:
        return HOST_CALL_SECONDS + (written + sum(map(elements, node.inputs))) / HOST_ELEMENTS_PER_SECOND
    if node.op in MATMULS:
        return _contraction_seconds(node, written, measure)
    if node.op == "recur":
        steps = measure(node.output.shape[1] - 1)
        return steps * sum(seconds_of(inner, measure) for inner in node.attrs["body"].nodes)
    if node.op == "tree_ensemble":
        return measure(node.output.shape[0]) * len(node.attrs["forest"].roots) / WALKS_PER_SECOND
    if node.op in ("reduce", "pool"):
        written = elements(node.inputs[0])
    return written / GATHERED_PER_SECOND


def _contraction_seconds(node: Node, written: int, measure: Measure) -> float:
    """Reading the weights overlaps with computing, but not wholly."""
    data, weights, *_ = node.inputs
    depth = measure(product(weights.shape[1:]) if node.op == "conv" else data.shape[-1])
    computing = 2 * written * depth / FLOPS
    reading = measure(product(weights.shape)) * weights.dtype.itemsize / WEIGHT_BYTES_PER_SECOND
    if data.dtype.itemsize == 1:
        computing /= 2
    elif _suits_winograd(node):  # which trades multiplications for larger weights
        computing, reading = computing / WINOGRAD_GAIN, reading * WINOGRAD_GAIN
    return math.hypot(computing, reading)


def _suits_winograd(node: Node) -> bool:
    if node.op != "conv" or node.attrs["groups"] > 1:
        return False
    window = node.attrs["window"]
    return set(window.strides) == {1} and max(window.sizes) > 1
