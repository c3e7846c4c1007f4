"""Adds up the gradients that a value gets from its readers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce

from stolon.core.dims import Dim, Shape, bounds
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.passes.autodiff.rule import Gradient, Part, Scattered, padded, zeros_like


def total(terms: Sequence[Gradient], shape: Shape) -> Value:
    dense = [term for term in terms if isinstance(term, Value)]
    by_axis: defaultdict[int, list[Part]] = defaultdict(list)
    for term in terms:
        if isinstance(term, Part):
            by_axis[term.axis].append(term)
    for axis, parts in by_axis.items():
        dense.extend(_joined(parts, axis, shape))
    scattered = [term for term in terms if isinstance(term, Scattered)]
    result = reduce(Value.__add__, dense) if dense else zeros_like(scattered[0].value, shape)
    for value, axis, indices in scattered:
        result = value.builder.emit("scatter", result, value, *indices, axis=axis, combine="add")
    return result


def _joined(parts: Sequence[Part], axis: int, shape: Shape) -> Iterator[Value]:
    """Whole tensors that add up to the parts. Those that surely do not overlap share one."""
    ranges: dict[tuple[Dim, Dim], Value] = {}
    for value, _, start in parts:
        key = start, start + value.shape[axis]
        ranges[key] = ranges[key] + value if key in ranges else value
    row: list[Value] = []
    reached: Dim = 0
    for start, stop in sorted(ranges, key=lambda ends: bounds(ends[0])):
        value = ranges[start, stop]
        if bounds(start - reached)[0] < 0:
            yield padded(value, [(start, shape[axis] - stop), *[(0, 0)] * (len(shape) - axis - 1)])
            continue
        if start != reached:
            row.append(zeros_like(value, ops.resized(shape, axis, start - reached)))
        row.append(value)
        reached = stop
    if row:
        if reached != shape[axis]:
            row.append(zeros_like(row[0], ops.resized(shape, axis, shape[axis] - reached)))
        yield ops.concat(row, axis)
