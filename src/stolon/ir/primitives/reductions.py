"""Reductions along axes, running reductions, and softmax."""

import numpy as np

from stolon.core.dtypes import F64, Array, DType, is_float, is_native, limits
from stolon.ir.primitive import Kind, Primitive, Type, Typed, expect

# Each is also the name of the elementwise primitive that joins two values.
COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def identity(combine: str, dtype: DType) -> float:
    """What a reduction over nothing gives."""
    lowest, highest = limits(dtype)
    return {"add": 0, "mul": 1, "max": lowest, "min": highest}[combine]


def widened(x: Array) -> Array:
    """Floats as float64, so that the interpreter is a better oracle than the kernels that it judges."""
    return x.astype(F64) if is_float(x.dtype) else x


def _infer_reduce(x: Typed, *, combine: str, axes: tuple[int, ...]) -> Type:
    expect(x.dtype.kind != "O" and (x.dtype.kind != "b" or combine in ("max", "min")), "needs numbers")
    expect(is_native(x.dtype) or combine in ("add", "mul"), f"a {combine} is not defined for {x.dtype}")
    return Type(x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _reduce(x: Array, *, combine: str, axes: tuple[int, ...]) -> Array:
    total = COMBINERS[combine].reduce(widened(x), axes, keepdims=True, initial=identity(combine, x.dtype))
    return np.asarray(total).astype(x.dtype)


def _cumulate(x: Array, *, combine: str, axis: int) -> Array:
    return COMBINERS[combine].accumulate(widened(x), axis).astype(x.dtype)


def _infer_softmax(x: Typed, *, axis: int) -> Type:
    expect(is_float(x.dtype), "softmax needs floats")
    expect(is_native(x.dtype), f"softmax is not defined for {x.dtype}")  # nor is the max that it becomes
    return Type(x.dtype, x.shape)


def softmax(x: Array, *, axis: int) -> Array:
    wide = widened(x)
    weights = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(weights / weights.sum(axis, keepdims=True)).astype(x.dtype)


PRIMITIVES = (
    Primitive("reduce", Kind.KERNEL, _infer_reduce, _reduce),  # keeps each reduced axis, with size 1
    Primitive("cumulate", Kind.KERNEL, lambda x, *, combine, axis: Type(x.dtype, x.shape), _cumulate),
    Primitive("softmax", Kind.KERNEL, _infer_softmax, softmax),
)
