"""Gradients of convolution and pooling.

Along an axis of stride s, the inputs r, r + s, r + 2s... are a *phase*. All of one phase meet the same taps,
so its gradient is a window of stride 1 over the result's. No work is spent on zeros between strides.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stolon.core import dims
from stolon.core.dims import Dim, Shape, ceil_div, product
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.window import Window
from stolon.passes.autodiff.rule import Rule, by_operand, padded, permuted, resized, sliced, zeros_like
from stolon.passes.simplify import reshaped


class _Phase(NamedTuple):
    """Along one axis. Tap i of the phase's window stands for `taps[i]` of the forward one."""

    taps: range
    dilation: int
    pads: tuple[Dim, Dim]
    start: int  # the first of the window's positions that belongs to the phase


# Takes the taps of a phase along each axis, and its window over the result. Returns the phase's gradient.
_Slide = Callable[[Sequence[range], Window], Value]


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


def _by_phases(g: Value, x: Value, window: Window, slide: _Slide) -> Value:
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
            found = sliced(found, axis, start, length)
        return ops.move_axis(found, 1, -1)

    parts = [gradient_of(choice) for choice in itertools.product(*by_axis)]
    for axis, stride in reversed(list(enumerate(window.strides, 1))):
        parts = [_interleaved(parts[i : i + stride], axis) for i in range(0, len(parts), stride)]
    found = permuted(parts[0], [0, x.rank - 1, *range(1, x.rank - 1)])
    for axis, start in enumerate(skipped, 2):
        found = sliced(found, axis, start, x.shape[axis])
    return found


def _interleaved(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    shape = parts[0].shape
    joined = parts[0].builder.emit("concat", *parts, axis=axis + 1)
    return reshaped(joined, resized(shape, axis, shape[axis] * len(parts)))


def _taps_of(x: Value, taps: Sequence[range]) -> Value:
    """Those elements of the last axes."""
    for axis, chosen in enumerate(taps, x.rank - len(taps)):
        x = sliced(x, axis, chosen.start, len(chosen), chosen.step if len(chosen) > 1 else 1)
    return x


def _covered(x: Value, window: Window, fill: float = 0) -> Value:
    """What each tap covers, as `[batch, channels, *positions, *taps]`."""
    bare = window._replace(pads=((0, 0),) * len(window.pads))
    return x.builder.emit("windows", padded(x, window.pads, fill), window=bare)


def _before_taps(x: Value) -> Value:
    """`[batch, channels, *positions]`, ready to broadcast against what the taps cover."""
    return reshaped(x, (*x.shape, *(1,) * (x.rank - 2)))


def _conv_by_input(g: Value, _: Value, x: Value, weights: Value, *, window: Window, groups: int) -> Value:
    filters, depth = weights.shape[0] // groups, weights.shape[1]
    swapped = ops.move_axis(reshaped(weights, (groups, filters, depth, *window.sizes)), 1, 2)

    def slide(taps: Sequence[range], reverse: Window) -> Value:
        filters_of_phase = reshaped(_taps_of(swapped, taps), (groups * depth, filters, *reverse.sizes))
        return g.builder.emit("conv", g, filters_of_phase, window=reverse, groups=groups)

    return _by_phases(g, x, window, slide)


def _conv_by_weights(g: Value, _: Value, x: Value, weights: Value, *, window: Window, groups: int) -> Value:
    covered, (batch, filters, *positions), depth = _covered(x, window), g.shape, weights.shape[1]
    if depth == 1 and groups > 1:
        return reshaped(_by_depthwise_filters(g, covered), weights.shape)
    # One product, whose depth is every position in every image.
    pixels, taps = batch * product(positions), math.prod(window.sizes)
    rows = reshaped(ops.move_axis(g, 1, -1), (pixels, groups, filters // groups))
    covered = reshaped(covered, (batch, groups, depth, *covered.shape[2:]))
    columns = reshaped(permuted(covered, [1, 0, *range(3, covered.rank), 2]), (groups, pixels, taps * depth))
    found = ops.matmul(permuted(rows, [1, 2, 0]), columns)
    return ops.move_axis(reshaped(found, (filters, *window.sizes, depth)), -1, 1)


def _by_depthwise_filters(g: Value, covered: Value) -> Value:
    """Each row is summed first, so that all taps read it while it is in the cache."""
    (batch, channels, *rest), last = covered.shape, g.rank
    by_channel: Shape = (batch, channels, g.shape[1] // channels, *_before_taps(g).shape[2:])
    terms = reshaped(g, by_channel) * reshaped(covered, (batch, channels, 1, *rest))
    return ops.reduce(ops.reduce(terms, "add", [last]), "add", [0, *range(3, last)])


def _pool(g: Value, y: Value, x: Value, *, window: Window, combine: str) -> Value:
    if combine == "add":
        return _by_phases(g, x, window, lambda _, w: g.builder.emit("pool", g, window=w, combine="add"))
    # The first of a window's maxima takes all of its gradient. NaN, as padding, equals none.
    count, tap_axes = math.prod(window.sizes), range(x.rank, 2 * x.rank - 2)
    numbers = reshaped(ops.cast(ops.iota(g.builder, count), g.dtype), window.sizes)
    is_maximum = ops.equal(_covered(x, window, math.nan), _before_taps(y))
    winners = ops.reduce(ops.where(is_maximum, numbers, count), "min", tap_axes, keepdims=False)

    def slide(taps: Sequence[range], reverse: Window) -> Value:
        wins = ops.equal(_covered(winners, reverse), _taps_of(numbers, taps))
        return ops.reduce(ops.where(wins, _covered(g, reverse), 0), "add", tap_axes, keepdims=False)

    return _by_phases(g, x, window, slide)


RULES: dict[str, Rule] = {"conv": by_operand(_conv_by_input, _conv_by_weights), "pool": by_operand(_pool)}
