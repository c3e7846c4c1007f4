"""Tensors whose contents are needed while the graph is built: shapes, axes, bounds and scales."""

import math

import numpy as np

from stolon.core.dims import Dim
from stolon.core.dtypes import BOOL, F64, I32, I64, Array, is_float
from stolon.ir import ops
from stolon.ir.folding import MOST_SIZES
from stolon.ir.graph import Value
from stolon.ir.primitive import Kind, expect

DEEPEST_TRACE = 16


def read_dims(value: Value) -> list[Dim]:
    """An integer tensor's elements. Those that depend on data become symbols, so one program serves all."""
    expect(value.dtype.kind in "biu", f"expected integers, got {value}")
    value = _symbolic(value, DEEPEST_TRACE)
    return [int(dim) if isinstance(dim, bool) else dim for dim in value.as_dims().flat]


def read_ints(value: Value) -> list[int]:
    """An integer tensor's elements. If they depend on data, each new set of them costs a compilation."""
    return [value.builder.assume.concrete(dim) for dim in read_dims(value)]


def read_dim(value: Value) -> Dim:
    dims = read_dims(value)
    expect(len(dims) == 1, f"expected one integer, got {value}")
    return dims[0]


def read_int(value: Value) -> int:
    return value.builder.assume.concrete(read_dim(value))


def read_count(value: Value, most: Dim) -> Dim:
    """A size that a kernel has counted. Its bound is a guard, from which a run's memory can be foreseen."""
    if value.array is not None:
        return int(value.array)
    count: Dim = value.builder.bind(value, 1, signed=False).as_dims()[0]
    value.builder.assume.require_at_most(count, most, "more was counted than there is")
    return count


def read_array(value: Value) -> Array:
    """Any small numeric tensor's contents, at the price of `read_ints`."""
    if value.array is not None:
        return value.array
    shape = [value.builder.assume.concrete(size) for size in value.shape]
    if not is_float(value.dtype):
        return np.array(read_ints(value)).astype(value.dtype).reshape(shape)
    bits = value.builder.emit("bitcast", ops.cast(value, F64), dtype=I64)
    return np.array(read_ints(bits), I64).view(F64).astype(value.dtype).reshape(shape)


def is_known_early(value: Value, depth: int = DEEPEST_TRACE) -> bool:
    """Whether it follows from sizes and small integer inputs alone."""
    if not _is_small_integer(value):
        return False
    if value.op in ("constant", "sizes", "input"):
        return True
    inputs = value.node.inputs
    plain = bool(depth and inputs) and value.node.primitive.kind is not Kind.HOST
    return plain and all(is_known_early(x, (depth - 1) // len(inputs)) for x in inputs)


def read_condition(value: Value) -> bool:
    """A scalar's truth, under a guard. An input that is compared with a constant likely equals it."""
    while value.op == "reshape":
        (value,) = value.node.inputs
    if value.op == "not":
        return not read_condition(*value.node.inputs)
    if value.op == "eq" and all(map(_is_small_integer, value.node.inputs)):
        (a,), (b,) = map(read_dims, value.node.inputs)
        return value.builder.assume.equal(a, b, likely=True)
    return not value.builder.assume.equal(read_dims(value)[0], 0)


def _symbolic(value: Value, depth: int) -> Value:
    """`value` as a constant or as `sizes`.

    Integer arithmetic is traced back and redone on symbols. That keeps relations such as
    `end - start == 4` in sight, and often reaches an input, which can be read before any kernel runs.
    """
    if value.op in ("constant", "sizes"):
        return value
    builder, node = value.builder, value.node
    traceable = node.primitive.kind in (Kind.ELEMENTWISE, Kind.VIEW) or node.op == "concat"
    if depth and traceable and all(map(_is_small_integer, node.inputs)):
        inputs = [_symbolic(x, (depth - 1) // len(node.inputs) if x.node.inputs else 0) for x in node.inputs]
        redone = builder.emit(node.op, *inputs, **node.attrs)
        if redone.op in ("constant", "sizes"):
            return redone
    shape = [builder.assume.concrete(size) for size in value.shape]
    expect(math.prod(shape) <= MOST_SIZES, f"{value} is too large to serve as sizes or axes")
    bound = ops.reshape(builder.bind(value, math.prod(shape)), shape)
    if value.dtype == I32:
        return builder.sizes(bound.as_dims(), I32)
    return ops.cast(bound, BOOL) if value.dtype == BOOL else bound


def _is_small_integer(value: Value) -> bool:
    static = [size for size in value.shape if isinstance(size, int)]
    return value.dtype in (I64, I32, BOOL) and len(static) == value.rank and math.prod(static) <= 16
