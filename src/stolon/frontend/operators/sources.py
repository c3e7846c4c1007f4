"""Operators that make a tensor from attributes, from sizes or from a few scalars."""

from collections.abc import Sequence

from stolon.core.dims import LARGEST_SIZE, Dim, ceil_div, product
from stolon.core.dtypes import F32, F64, I64, OBJECT, Array, is_integer
from stolon.frontend.containers import AnyValue
from stolon.frontend.model_file import dtype_of
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_dims

_EXACT_IN_FLOAT32 = 2**23  # and so is the difference of two such numbers


@operator("Identity", "MemcpyFromHost", "MemcpyToHost")
def identity(x: AnyValue) -> AnyValue:
    """ONNX Runtime puts the copies into a model that it has optimised for a GPU."""
    return x


@operator("Constant")
def constant(
    context: Context,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Value:
    forms = {
        None: (value, sparse_value),
        F32: (value_float, value_floats),
        I64: (value_int, value_ints),
        OBJECT: (value_string, value_strings),
    }
    given = [(content, dtype) for dtype, pair in forms.items() for content in pair if content is not None]
    expect(len(given) == 1, "needs exactly one value attribute")
    return context.builder.constant(*given[0])


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = shape.builder.constant(0, F32) if value is None else shape.builder.constant(value)
    return ops.broadcast_to(ops.reshape(fill, ()), read_dims(shape))


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return x.builder.sizes(x.shape[start:end])


@operator("Size")
def size_of(x: Value) -> Value:
    return x.builder.sizes(product(x.shape))


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    expect(x.rank == 2, f"needs a matrix, got {x}")
    row, column = (ops.iota(x.builder, x.shape[axis], axis, 2) for axis in range(2))
    return ops.cast(ops.equal(column - row, k), x.dtype if dtype is None else dtype_of(dtype))


@operator("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype, assume = start.dtype, start.builder.assume
    start, limit, delta = (ops.widen(ops.reshape(x, ())) for x in (start, limit, delta))
    first, end, step = map(_whole_number, (start, limit, delta))
    if first is None or end is None or step is None:
        count = _count_floats(start, limit, delta)
    elif assume.at_most(1, step, likely=True):
        count = ceil_div(end - first, step)
    else:
        assume.require_at_most(step, -1, "the step must not be zero")
        count = ceil_div(first - end, -step)
    if not assume.at_most(0, count, likely=True):
        count = 0
    series = ops.cast(ops.iota(start.builder, count), start.dtype)
    if delta.array is None or delta.array != 1:
        series = series * delta
    if start.array is None or start.array != 0:
        series = series + start
    return ops.cast(series, dtype)


@operator("Range", domain="com.microsoft")
def range_with_optional_step(start: Value, limit: Value, delta: Value | None = None) -> Value:
    return range_(start, limit, delta or start.builder.constant(1, start.dtype))


def _whole_number(x: Value) -> Dim | None:
    """A scalar as a size, if it is one. Exporters cast sizes to float, and that need not hide them."""
    if is_integer(x.dtype):
        return read_dims(x)[0]
    size: Dim
    if x.array is not None and float(x.array).is_integer():
        size = int(x.array)
    elif x.op == "cast" and x.node.inputs[0].op == "sizes":
        (size,) = read_dims(x.node.inputs[0])
    else:
        return None
    at_most = x.builder.assume.at_most
    return size if at_most(-_EXACT_IN_FLOAT32, size) and at_most(size, _EXACT_IN_FLOAT32) else None


def _count_floats(start: Value, limit: Value, delta: Value) -> Dim:
    steps = ops.cast(limit - start, F64) / ops.cast(delta, F64)
    (count,) = read_dims(ops.cast(ops.apply("ceil", steps), I64))
    delta.builder.assume.require_at_most(count, LARGEST_SIZE, "the step is zero, or far too small")
    return count
