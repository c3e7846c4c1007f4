"""Array functions in NumPy's manner, for writing operators and rewrites.

They take negative axes, broadcast, and turn what they need of symbolic sizes into guards.
"""

from collections.abc import Iterable, Sequence

from stolon.core.dims import Dim, Shape, product
from stolon.core.dtypes import BOOL, F32, I64, DType, is_half, is_integer
from stolon.ir.graph import Builder, Operand, Value
from stolon.ir.primitive import expect
from stolon.ir.window import Window


def axis_of(axis: int, rank: int) -> int:
    expect(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({axis_of(axis, rank) for axis in axes}))


# Elementwise


def apply(op: str, *operands: Operand) -> Value:
    """Any elementwise primitive, by name."""
    return next(x for x in operands if isinstance(x, Value)).builder.apply(op, *operands)


def maximum(a: Operand, b: Operand) -> Value:
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return apply("min", a, b)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def equal(a: Operand, b: Operand) -> Value:
    return apply("eq", a, b)


def is_nan(x: Value) -> Value:
    return ~equal(x, x)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """At least one of `a` and `b` must be a value, to give the result its type."""
    return apply("where", condition, a, b)


def exp(x: Value) -> Value:
    return apply("exp", x)


def log(x: Value) -> Value:
    return apply("log", x)


def sqrt(x: Value) -> Value:
    return apply("sqrt", x)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else x.builder.emit("cast", x, dtype=dtype)


def widen(x: Value) -> Value:
    """Half floats as float32, in which sums are kept; other types as they are."""
    return cast(x, F32) if is_half(x.dtype) else x


# Sources


def iota(builder: Builder, size: Dim, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, 2... as int64, along `axis` of a tensor whose other sizes are 1."""
    axis = axis_of(axis, rank)
    return reshape(builder.emit("iota", size=size), [size if i == axis else 1 for i in range(rank)])


def full(builder: Builder, shape: Sequence[Dim], fill: Operand, dtype: DType) -> Value:
    return broadcast_to(builder.value(fill, dtype), shape)


# Views


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """Every size is given: there is no -1."""
    shape = tuple(shape)
    if shape == x.shape:
        return x
    x.builder.assume.require_equal(product(x.shape), product(shape), f"cannot reshape {x} to {list(shape)}")
    return x.builder.emit("reshape", x, shape=shape)


def with_shape(x: Value, shape: Sequence[Dim], error: str) -> Value:
    """`x`, required to have `shape`, and from now on known to."""
    expect(x.rank == len(shape), f"{error}: expected rank {len(shape)}, got {x}")
    for size, wanted in zip(x.shape, shape, strict=True):
        x.builder.assume.require_equal(size, wanted, error)
    return x if x.shape == tuple(shape) else x.builder.emit("reshape", x, shape=tuple(shape))


def unsqueeze(x: Value, *axes: int) -> Value:
    """`axes` are positions in the result."""
    rank = x.rank + len(axes)
    new, sizes = axes_of(axes, rank), iter(x.shape)
    expect(len(new) == len(axes), f"the axes {axes} repeat")
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(x: Value, *axes: int) -> Value:
    dropped = axes_of(axes, x.rank)
    for axis in dropped:
        x.builder.assume.require_equal(x.shape[axis], 1, f"axis {axis} of {x} must have size 1")
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in dropped)
    return x.builder.emit("reshape", x, shape=shape) if dropped else x


def transpose(x: Value, order: Iterable[int]) -> Value:
    order = tuple(axis_of(axis, x.rank) for axis in order)
    return x if order == tuple(range(x.rank)) else x.builder.emit("transpose", x, order=order)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
    return transpose(x, order)


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    shape = tuple(shape)
    x = x.builder.conform(x, shape)
    return x if x.shape == shape else x.builder.emit("broadcast", x, shape=shape)


def narrow(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    """`size` elements along `axis`, from `start`. Nothing is clamped, and a negative start is an error."""
    axis = axis_of(axis, x.rank)
    first, last = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
    if size != 0:
        x.builder.assume.require_at_most(0, first, f"a slice starts before axis {axis} of {x}")
        x.builder.assume.require_at_most(last + 1, x.shape[axis], f"a slice ends after axis {axis} of {x}")
    return sliced(x, axis, start, size, step)


def sliced(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    """`narrow`, to a range that is known to be inside. It adds no guard."""
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    starts, steps = resized((0,) * x.rank, axis, start), resized((1,) * x.rank, axis, step)
    return x.builder.emit("slice", x, starts=starts, sizes=resized(x.shape, axis, size), steps=steps)


def select(x: Value, axis: int, index: Dim) -> Value:
    """One position along `axis`, which is dropped."""
    return squeeze(narrow(x, axis, index, 1), axis)


def flip(x: Value, axis: int) -> Value:
    axis = axis_of(axis, x.rank)
    return x if x.shape[axis] == 1 else sliced(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    axis = axis_of(axis, x.rank)
    x.builder.assume.require_equal(sum(sizes), x.shape[axis], "the parts do not add up to the whole")
    parts: list[Value] = []
    start: Dim = 0
    for size in sizes:
        parts.append(narrow(x, axis, start, size))
        start = start + size
    return parts


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


# Moving elements


def concat(parts: Sequence[Value], axis: int) -> Value:
    expect(len({part.rank for part in parts}) == 1, f"cannot join {list(parts)}")
    axis = axis_of(axis, parts[0].rank)
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    others = zip(*(part.shape for part in parts), strict=True)
    shape = tuple(min(sizes, key=lambda size: not isinstance(size, int)) for sizes in others)
    error = "the parts may differ only along the axis that joins them"
    parts = [with_shape(part, resized(shape, axis, part.shape[axis]), error) for part in parts]
    return parts[0] if len(parts) == 1 else parts[0].builder.emit("concat", *parts, axis=axis)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def pad(x: Value, pads: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Value:
    """`pads` has an amount before and after each axis. A negative amount crops."""
    expect(len(pads) == x.rank, f"{x} needs {x.rank} pairs of pads")
    at_most, shape = x.builder.assume.at_most, x.shape
    grown = tuple((low if at_most(0, low) else 0, high if at_most(0, high) else 0) for low, high in pads)
    if any(pair != (0, 0) for pair in grown):
        x = x.builder.emit("pad", x, reshape(x.builder.value(fill, x.dtype), ()), pads=grown)
    for axis, (low, high) in enumerate(pads):
        x = narrow(x, axis, grown[axis][0] - low, low + shape[axis] + high)
    return x


def gather(x: Value, *indices: Value, axis: int = 0) -> Value:
    """`x[:, :, i, j]`, with `axis` colons. Negative indices count from the end."""
    return x.builder.emit("gather", x, *_indices(indices), axis=axis_of(axis, x.rank))


def scatter(x: Value, updates: Value, *indices: Value, axis: int = 0, combine: str | None = None) -> Value:
    """A copy of `x` with `x[:, :, i, j] = updates`, or joined with them by add, mul, max or min."""
    axis, aligned = axis_of(axis, x.rank), _indices(indices)
    picked = x.builder.broadcast_shape(*(index.shape for index in aligned))
    shape = (*x.shape[:axis], *picked, *x.shape[axis + len(indices) :])
    updates = with_shape(updates, shape, "the updates do not match the indices")
    return x.builder.emit("scatter", x, updates, *aligned, axis=axis, combine=combine)


def _indices(indices: Sequence[Value]) -> list[Value]:
    expect(all(is_integer(index.dtype) for index in indices), "indices must be integers")
    return indices[0].builder.align(*(cast(index, I64) for index in indices))


# Reductions


def reduce(x: Value, combine: str, axes: Iterable[int], *, keepdims: bool = True) -> Value:
    """Reduce by add, mul, max or min."""
    axes = axes_of(axes, x.rank)
    long = tuple(axis for axis in axes if x.shape[axis] != 1)
    if long and combine == "add" and is_integer(x.dtype) and (repeated := _repeated(x)):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        x = broadcast_to(repeated * product(x.shape[axis] for axis in axes), shape)  # so it can be a size
    elif long:
        x = x.builder.emit("reduce", x, combine=combine, axes=long)
    return x if keepdims else squeeze(x, *axes)


def _repeated(x: Value) -> Value | None:
    """The constant that fills `x`, as a mask of ones."""
    if x.op == "cast" and (source := _repeated(x.node.inputs[0])):
        return cast(source, x.dtype)
    fill = x.node.inputs[0].array if x.op == "broadcast" else None
    return x.node.inputs[0] if fill is not None and fill.size == 1 else None


def mean(x: Value, axes: Iterable[int]) -> Value:
    axes = axes_of(axes, x.rank)
    return reduce(x, "add", axes) / product(x.shape[axis] for axis in axes)


def cumulate(x: Value, combine: str, axis: int) -> Value:
    expect(x.dtype != BOOL, "needs numbers")
    return x.builder.emit("cumulate", x, combine=combine, axis=axis_of(axis, x.rank))


def softmax(x: Value, axis: int) -> Value:
    return x.builder.emit("softmax", x, axis=axis_of(axis, x.rank))


# Contractions. Those of two 8-bit integer operands give int32.


def matmul(a: Value, b: Value) -> Value:
    expect(a.rank > 0 and b.rank > 0, "a matrix product cannot take a scalar")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, -1)), -1)
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2)
    builder, error = a.builder, f"cannot multiply {a} by {b}"
    depth = a.shape[-1] if isinstance(a.shape[-1], int) else b.shape[-2]
    a = with_shape(a, resized(a.shape, a.rank - 1, depth), error)
    b = with_shape(b, resized(b.shape, b.rank - 2, depth), error)
    batch = builder.broadcast_shape(a.shape[:-2], b.shape[:-2])
    return builder.emit("dot", *(builder.conform(x, (*batch, *x.shape[-2:])) for x in (a, b)))


def conv(x: Value, weights: Value, window: Window, groups: int = 1) -> Value:
    _check_window(x, window)
    expect(groups > 0 and weights.rank == x.rank, f"cannot convolve {x} with {weights} in {groups} groups")
    weights = with_shape(weights, [x.builder.assume.concrete(size) for size in weights.shape], "")
    x = with_shape(x, resized(x.shape, 1, weights.shape[1] * groups), "the channels do not match the weights")
    return x.builder.emit("conv", x, weights, window=window, groups=groups)


def pool(x: Value, combine: str, window: Window) -> Value:
    """The max or the sum (add) of each window of `[N, C, ...]`. Padding takes no part."""
    _check_window(x, window)
    return x.builder.emit("pool", x, window=window, combine=combine)


def _check_window(x: Value, window: Window) -> None:
    expect(x.rank > 2 and all(len(field) == x.rank - 2 for field in window), f"the window does not fit {x}")
    expect(min(*window.sizes, *window.strides, *window.dilations) > 0, "a window's sizes must be positive")
    for pair in window.pads:
        for amount in pair:
            x.builder.assume.require_at_most(0, amount, "a window's padding is negative")
