"""Cutting, joining and padding."""

from collections import defaultdict
from collections.abc import Sequence

from stolon.core.dims import Dim, Expr, bounds, ceil_div, evaluate
from stolon.frontend.operators.interpolation import picked
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_dims, read_ints

_TO_THE_END = (2**31 - 1, 2**63 - 1)  # in either direction, as ONNX Runtime reads them


@operator("Concat", since=4)
def concat(first: Value, *others: Value, axis: int) -> Value:
    return ops.concat([first, *others], axis)


@operator("Split", since=2)
def split(
    context: Context,
    x: Value,
    sizes: Value | None = None,
    *,
    axis: int = 0,
    split: Sequence[Dim] = (),
    num_outputs: int | None = None,
) -> list[Value]:
    """The sizes are an attribute in older opsets, and an input in newer ones."""
    if sizes is not None:
        split = read_dims(sizes)
    if not split:
        whole, count = x.shape[ops.axis_of(axis, x.rank)], context.output_count
        if num_outputs is None:
            split = [whole // count] * count
        else:
            part = ceil_div(whole, count)
            split = [*[part] * (count - 1), whole - part * (count - 1)]
    expect(len(split) == context.output_count, f"has {context.output_count} outputs for {len(split)} parts")
    expect(num_outputs in (None, len(split)), f"has {len(split)} outputs, but num_outputs is {num_outputs}")
    return ops.split(x, axis, split)


@operator("Slice", since=10)
@operator("DynamicSlice")  # its experimental forerunner
def slice_(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    given_axes, given_steps = ([] if value is None else read_ints(value) for value in (axes, steps))
    begins, stops = read_dims(starts), read_dims(ends)
    chosen, strides = _distinct(given_axes or range(len(begins)), x.rank), given_steps or [1] * len(begins)
    lengths_agree = len(begins) == len(stops) == len(chosen) == len(strides)
    expect(lengths_agree, "starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(chosen, begins, stops, strides, strict=True):
        x = _slice_axis(x, axis, start, end, step)
    return x


@operator("Slice")
def slice_by_attributes(
    x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Value:
    return slice_(x, *map(x.builder.sizes, (starts, ends, axes)))


def _slice_axis(x: Value, axis: int, start: Dim, end: Dim, step: int) -> Value:
    """Each clamp is decided and guarded, which leaves plain sizes for the operators that follow."""
    expect(step != 0, "a step must not be zero")
    size, at_most = x.shape[axis], x.builder.assume.at_most

    def position(index: Dim, low: int | None, high: Dim | None) -> Dim:
        # A computed index is usually in range, whereas a large constant usually means "all of it".
        in_range = True if isinstance(index, Expr) else None
        if not at_most(0, index):
            index = index + size
            if low is not None and not at_most(low, index, likely=in_range):
                index = low
        if high is not None and bounds(index - high)[0] >= 0:
            return high
        if isinstance(high, int) and evaluate(index, defaultdict(lambda: 1)) > high:
            in_range = None  # it could fit only if something were empty
        return index if high is None or at_most(index, high, likely=in_range) else high

    # A position that is out of range on the side left open gives a negative span.
    if step > 0:
        start = position(start, 0, None)
        span = (size if end in _TO_THE_END else position(end, None, size)) - start
    else:
        start = size - 1 if start == -1 else position(start, 0, size - 1)
        open_ended = any(x.builder.assume.equal(end, marker) for marker in _TO_THE_END)
        span = start - (-1 if open_ended else position(end, -1, None))
    if not at_most(0, span, likely=True):
        return ops.narrow(x, axis, 0, 0)
    count = ceil_div(span, abs(step))
    return ops.narrow(x, axis, start, count, 1 if count in (0, 1) else step)


@operator("Pad", since=11)
def pad(
    x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    chosen, amounts = range(x.rank) if axes is None else read_ints(axes), read_dims(pads)
    count = len(chosen)
    expect(mode in ("constant", "edge", "reflect", "wrap"), f"{mode!r} is not a padding mode")
    expect(len(amounts) == 2 * count, f"{count} axes need {2 * count} pads, got {len(amounts)}")
    pairs = {axis: (amounts[i], amounts[i + count]) for i, axis in enumerate(_distinct(chosen, x.rank))}
    if mode == "constant":
        value = 0 if fill is None or 0 in fill.shape else fill
        return ops.pad(x, [pairs.get(axis, (0, 0)) for axis in range(x.rank)], value)
    sources = {}
    for axis, (low, high) in pairs.items():
        before, after = (amount if x.builder.assume.at_most(0, amount) else 0 for amount in (low, high))
        size = x.shape[axis] + (low - before) + (high - after)  # a negative amount crops
        x = ops.narrow(x, axis, before - low, size)
        if (before, after) != (0, 0):
            sources[axis] = _brought_inside(ops.iota(x.builder, before + size + after) - before, size, mode)
    return picked(x, sources)


@operator("Pad", since=2)
def pad_by_attributes(x: Value, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Value:
    return pad(x, x.builder.sizes(pads), x.builder.value(value, x.dtype), mode=mode)


def _brought_inside(index: Value, size: Dim, mode: str) -> Value:
    if mode == "edge":
        return ops.clip(index, 0, size - 1)
    if mode == "wrap":
        return ops.apply("rem", index, size)  # a negative index counts from the end
    return (size - 1) - abs(ops.apply("rem", abs(index), 2 * (size - 1)) - (size - 1))


@operator("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    sizes, chosen = read_dims(shape), _distinct(axes or range(x.rank), x.rank)
    expect(len(sizes) == len(chosen), f"{len(chosen)} axes need as many sizes, got {len(sizes)}")
    pads: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, size in zip(chosen, sizes, strict=True):
        growth = size - x.shape[axis]
        if x.builder.assume.at_most(growth, 0):
            x = ops.narrow(x, axis, -growth // 2, size)
        else:
            pads[axis] = (growth // 2, growth - growth // 2)
    return ops.pad(x, pads)


def _distinct(axes: Sequence[int], rank: int) -> list[int]:
    """The axes counted from the front, in the order given."""
    expect(len(ops.axes_of(axes, rank)) == len(axes), f"the axes {list(axes)} repeat")
    return [axis % rank for axis in axes]
