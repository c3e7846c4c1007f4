"""Gradients of convolution and pooling."""

import math
from collections.abc import Sequence

from stolon.core.dims import Shape, product
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.window import Window
from stolon.passes.autodiff.overlaps import by_phases, from_tiles, is_tiling
from stolon.passes.autodiff.rule import Rule, by_operand, padded
from stolon.passes.simplify import permuted, reshaped


def _taps_of(x: Value, taps: Sequence[range]) -> Value:
    """Those elements of the last axes."""
    for axis, chosen in enumerate(taps, x.rank - len(taps)):
        x = ops.sliced(x, axis, chosen.start, len(chosen), chosen.step if len(chosen) > 1 else 1)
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
    if is_tiling(window) and groups == 1:
        by_filter = reshaped(ops.move_axis(weights, 1, -1), (filters, product(weights.shape[1:])))
        tiles = ops.matmul(ops.move_axis(g, 1, -1), by_filter)
        tiles = reshaped(tiles, (*tiles.shape[:-1], *window.sizes, depth))
        return from_tiles(ops.move_axis(tiles, -1, 1), x, window)
    swapped = ops.move_axis(reshaped(weights, (groups, filters, depth, *window.sizes)), 1, 2)

    def slide(taps: Sequence[range], reverse: Window) -> Value:
        filters_of_phase = reshaped(_taps_of(swapped, taps), (groups * depth, filters, *reverse.sizes))
        return g.builder.emit("conv", g, filters_of_phase, window=reverse, groups=groups)

    return by_phases(g, x, window, slide)


def _conv_by_weights(g: Value, _: Value, x: Value, weights: Value, *, window: Window, groups: int) -> Value:
    covered, (batch, filters, *positions), depth = _covered(x, window), g.shape, weights.shape[1]
    if depth == 1 and groups > 1:
        return reshaped(_by_depthwise_filters(g, covered), weights.shape)
    # One matmul, whose depth is every position in every image.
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
        if is_tiling(window):
            return from_tiles(ops.broadcast_to(_before_taps(g), (*g.shape, *window.sizes)), x, window)
        return by_phases(g, x, window, lambda _, w: g.builder.emit("pool", g, window=w, combine="add"))
    # The first of a window's maxima takes all of its gradient. NaN, as padding, equals none.
    count, tap_axes = math.prod(window.sizes), range(x.rank, 2 * x.rank - 2)
    numbers = reshaped(ops.cast(ops.iota(g.builder, count), g.dtype), window.sizes)
    is_maximum = ops.equal(_covered(x, window, math.nan), _before_taps(y))
    winners = ops.reduce(ops.where(is_maximum, numbers, count), "min", tap_axes, keepdims=False)
    if is_tiling(window):
        return from_tiles(ops.where(ops.equal(_before_taps(winners), numbers), _before_taps(g), 0), x, window)

    def slide(taps: Sequence[range], reverse: Window) -> Value:
        wins = ops.equal(_covered(winners, reverse), _taps_of(numbers, taps))
        return ops.reduce(ops.where(wins, _covered(g, reverse), 0), "add", tap_axes, keepdims=False)

    return by_phases(g, x, window, slide)


RULES: dict[str, Rule] = {"conv": by_operand(_conv_by_input, _conv_by_weights), "pool": by_operand(_pool)}
