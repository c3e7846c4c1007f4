"""Running a program on one range of an independent dimension at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from stolon.core.dims import evaluate
from stolon.core.dtypes import Array
from stolon.core.guards import Bindings
from stolon.program.program import Independent, Program

MOST_LENGTHS = 16  # that are tried for one dimension

# Takes a slice's inputs and, by position, the outputs that it may write in place. Returns all its results.
RunSlice: TypeAlias = Callable[[list[Array], dict[int, Array]], list[Array]]


class Slicing(NamedTuple):
    """`count` slices of one `length`. The last overlaps the one before it if that does not divide."""

    along: Independent
    length: int
    count: int  # type: ignore[assignment]  # hides `tuple.count`
    bindings: Bindings  # of one slice's inputs


def slicings(program: Program, bindings: Bindings) -> list[Slicing]:
    """The ways to cut the inputs that `bindings` describe into slices that `program` runs, fewest first."""
    found = []
    for along in program.independent:
        names = [f"in{position}.{axis}" for position, axis in enumerate(along.inputs) if axis is not None]
        total = bindings[names[0]]
        for length in _lengths(total):
            sliced = bindings | dict.fromkeys(names, length)
            if all(guard.holds(sliced) for guard in program.guards):
                found.append(Slicing(along, length, math.ceil(total / length), sliced))
    return sorted(found, key=lambda slicing: slicing.count)


def _lengths(total: int) -> list[int]:
    """Longest first. 2 is always among them, since a guard often rules out 1."""
    counts = (base << power for power in range(total.bit_length()) for base in (2, 3))  # 2, 3, 4, 6, 8...
    lengths = {math.ceil(total / count) for count in counts}
    spaced = sorted(lengths - {1, 2}, reverse=True)
    stride = max(1, math.ceil(len(spaced) / (MOST_LENGTHS - 2)))
    return [length for length in (*spaced[::stride], 2, 1) if length < total]


def copied_bytes(slicing: Slicing, program: Program) -> int:
    """What one slice needs for copies of the inputs of which it is not a contiguous part."""
    bindings = slicing.bindings
    return sum(
        evaluate(slot.size, bindings) * slot.dtype.itemsize
        for position, (axis, slot) in enumerate(zip(slicing.along.inputs, program.slots, strict=False))
        if axis is not None and any(bindings[f"in{position}.{before}"] > 1 for before in range(axis))
    )


def run_in_slices(slicing: Slicing, inputs: Sequence[Array], outputs: Sequence[Array], run: RunSlice) -> None:
    """Fill the whole `outputs`, which must share no memory with `inputs`."""
    along, length = slicing.along, slicing.length
    total = next(x.shape[axis] for x, axis in zip(inputs, along.inputs, strict=True) if axis is not None)

    def part(whole: Array, axis: int | None, start: int) -> Array:
        if axis is None:
            return whole
        each = whole.shape[axis] // total
        return whole[*[slice(None)] * axis, start * each : (start + length) * each]

    for number in range(slicing.count):
        cut = partial(part, start=min(number * length, total - length))
        _run_slice([*map(cut, inputs, along.inputs)], [*map(cut, outputs, along.outputs)], run)


def _run_slice(inputs: list[Array], outputs: list[Array], run: RunSlice) -> None:
    """A function of its own, so that a slice's copies and results are gone before the next starts."""
    out = {position: x for position, x in enumerate(outputs) if x.flags.c_contiguous and x.flags.aligned}
    results = run([np.require(x, requirements=["C", "A"]) for x in inputs], out)
    for output, result in zip(outputs, results, strict=True):
        if not np.may_share_memory(output, result):
            output[...] = result.reshape(output.shape)
