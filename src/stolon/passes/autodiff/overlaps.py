"""Carries a gradient from the positions of a sliding window back to the elements that it covers.

Along an axis of stride s, the inputs r, r + s, r + 2s... are a *phase*. All of one phase meet the same taps,
so its gradient is a window of stride 1 over the result's. No work is spent on zeros between strides.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stolon.core import dims
from stolon.core.dims import Dim, ceil_div
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.window import Window
from stolon.passes.autodiff.rule import padded, zeros_like
from stolon.passes.simplify import permuted, reshaped


def is_tiling(window: Window) -> bool:
    """Whether its positions lie side by side. It then has as many phases as taps, and needs none."""
    return window.sizes == window.strides == window.spans and math.prod(window.sizes) > 1


def from_tiles(tiles: Value, x: Value, window: Window) -> Value:
    """The gradient of `x`, from that of each tap as `[batch, channels, *positions, *taps]`."""
    spatial = range(2, x.rank)
    extents = [tiles.shape[axis] * size for axis, size in zip(spatial, window.sizes, strict=True)]
    paired = permuted(tiles, [0, *(i for axis in spatial for i in (axis, axis + len(spatial))), 1])
    found = ops.move_axis(reshaped(paired, (x.shape[0], *extents, x.shape[1])), -1, 1)
    axes = zip(window.pads, x.shape[2:], extents, strict=True)
    found = padded(found, [(0, dims.maximum(low + size - reached, 0)) for (low, _), size, reached in axes])
    for axis, (low, _) in enumerate(window.pads, 2):
        found = ops.sliced(found, axis, low, x.shape[axis])
    return found


class _Phase(NamedTuple):
    """Along one axis. Tap i of the phase's window stands for `taps[i]` of the forward one."""

    taps: range
    dilation: int
    pads: tuple[Dim, Dim]
    start: int  # the first of the window's positions that belongs to the phase


# Takes the taps of a phase along each axis, and its window over the result. Returns the phase's gradient.
Slide = Callable[[Sequence[range], Window], Value]


def _phases(window: Window, axis: int, low: int, length: Dim, results: Dim) -> list[_Phase | None]:
    """Each is `length` long. One that no tap meets is None."""
    size, stride, gap = window.sizes[axis], window.strides[axis], window.dilations[axis]
    common = math.gcd(stride, gap)
    phases: list[_Phase | None] = []
    for rest in range(stride):
        meeting = [tap for tap in range(size) if (rest + low - tap * gap) % stride == 0]
        if not meeting:
            phases.append(None)
            continue
        first, last = ((rest + low - tap * gap) // stride for tap in (meeting[-1], meeting[0]))
        pads = max(-first, 0), dims.maximum(length + last - results, 0)
        taps = range(meeting[-1], meeting[0] - 1, -stride // common)
        phases.append(_Phase(taps, gap // common, pads, max(first, 0)))
    return phases


def by_phases(g: Value, x: Value, window: Window, slide: Slide) -> Value:
    """The gradient of `x`. It is put together channels last, as the kernels write it."""
    # Padding of unknown size would leave the phases unknown, so it counts as input and is cut off at the end.
    skipped = [0 if isinstance(low, int) else low for low, _ in window.pads]
    lengths = [ceil_div(a + n, s) for a, n, s in zip(skipped, x.shape[2:], window.strides, strict=True)]
    by_axis = [
        _phases(window, axis, low if isinstance(low, int) else 0, lengths[axis], g.shape[2 + axis])
        for axis, (low, _) in enumerate(window.pads)
    ]

    def gradient_of(choice: Sequence[_Phase | None]) -> Value:
        phases = [phase for phase in choice if phase]
        if len(phases) < len(choice):
            return zeros_like(g, (x.shape[0], *lengths, x.shape[1]))
        taps, dilations, pads, starts = zip(*phases, strict=True)
        found = slide(taps, Window(tuple(map(len, taps)), (1,) * len(taps), dilations, pads))
        for axis, (start, length) in enumerate(zip(starts, lengths, strict=True), 2):
            found = ops.sliced(found, axis, start, length)
        return ops.move_axis(found, 1, -1)

    parts = [gradient_of(choice) for choice in itertools.product(*by_axis)]
    for axis, stride in reversed(list(enumerate(window.strides, 1))):
        parts = [_interleaved(parts[i : i + stride], axis) for i in range(0, len(parts), stride)]
    found = permuted(parts[0], [0, x.rank - 1, *range(1, x.rank - 1)])
    for axis, start in enumerate(skipped, 2):
        found = ops.sliced(found, axis, start, x.shape[axis])
    return found


def _interleaved(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    shape = parts[0].shape
    joined = parts[0].builder.emit("concat", *parts, axis=axis + 1)
    return reshaped(joined, ops.resized(shape, axis, shape[axis] * len(parts)))
