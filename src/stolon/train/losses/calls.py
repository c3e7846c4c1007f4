"""From the arguments of a NumPy call to those of its function over `Value`s.

A loss has only three types: the trainer's floats, int64 and bool.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stolon.core.dims import Dim, product
from stolon.core.dtypes import BOOL, F32, I64, DType, is_float, is_integer
from stolon.ir import ops
from stolon.ir.graph import Builder, Value
from stolon.ir.primitive import Mismatch, expect


def computed_type(dtype: DType, real: DType) -> DType:
    expect(is_float(dtype) or is_integer(dtype) or dtype == BOOL, f"a loss cannot compute with {dtype}")
    return real if is_float(dtype) else I64 if is_integer(dtype) else BOOL


def call(
    name: str,
    function: Callable[..., Any],
    builder: Builder,
    real: DType,
    arguments: Any,
    keywords: Any,
    least: DType = BOOL,
) -> Any:
    """A parameter's annotation says what it takes. A first one that is a `Builder` is supplied."""

    def tensor(x: Any) -> Value:
        if isinstance(x, list | tuple) and any(isinstance(each, Value) for each in x):
            return ops.stack(promoted(*map(tensor, x)), 0)
        if isinstance(x, Value):
            return x
        array = np.asarray(x)
        return builder.constant(array, computed_type(array.dtype, real))

    readers: dict[object, Callable[[Any], Any]] = {
        Value: lambda x: promoted(tensor(x), least=least)[0],
        Value | None: lambda x: None if x is None else tensor(x),
        Sequence[Value]: lambda xs: [*map(tensor, xs)],
        DType | None: lambda x: None if x is None else computed_type(np.dtype(x), real),
    }
    keywords = {key: x for key, x in keywords.items() if key != "device" and (key != "order" or x != "C")}
    signature = inspect.signature(function)
    supplied = [builder] if next(iter(signature.parameters.values())).annotation is Builder else []
    try:
        bound = signature.bind(*supplied, *arguments, **keywords)
        for key, given in bound.arguments.items():
            parameter = signature.parameters[key]
            if reader := readers.get(parameter.annotation):
                is_many = parameter.kind is parameter.VAR_POSITIONAL
                bound.arguments[key] = tuple(map(reader, given)) if is_many else reader(given)
        results = function(*bound.args, **bound.kwargs)
    except TypeError as error:
        raise Mismatch(f"{name} cannot be traced with these arguments: {error}") from error
    if not isinstance(results, Value):
        return results
    if results.dtype == F32 and real not in (F32, least):  # made of integers, and short of the loss's digits
        return call(name, function, builder, real, arguments, keywords, least=real)
    return ops.cast(results, computed_type(results.dtype, real))


def promoted(*operands: Value, least: DType = BOOL) -> list[Value]:
    dtypes = (least, *(x.dtype for x in operands))
    dtype = max(dtypes, key=lambda dtype: (is_float(dtype), dtype.itemsize))
    return [ops.cast(x, dtype) for x in operands]


def floating(x: Value) -> Value:
    return promoted(x, least=F32)[0]


def raveled(a: Value) -> Value:
    return ops.reshape(a, [product(a.shape)])


def truth(x: Value) -> Value:
    return x if x.dtype == BOOL else ~ops.equal(x, 0)


def as_size(x: Any) -> Dim:
    """A whole number, or arithmetic on sizes."""
    if isinstance(x, Value) and x.op in ("sizes", "constant") and x.shape == () and is_integer(x.dtype):
        size: Dim = x.as_dims().item()
        return size
    if not isinstance(x, int | np.integer):
        raise Mismatch(f"a size must be a whole number that does not depend on values, not {x!r}")
    return int(x)


def as_shape(x: Any) -> list[Dim]:
    return [*map(as_size, x if isinstance(x, list | tuple | np.ndarray) else [x])]


def as_axes(axis: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else ops.axes_of(np.ravel(axis).tolist(), rank)
