"""Dequantisation, which stays whole until the passes have seen what reads it."""

import numpy as np

from stolon.core.dtypes import F32, Array
from stolon.ir.primitive import Kind, Primitive, Type, Typed, expect, joint_shape, same_dtype


def _infer(x: Typed, scale: Typed, zero: Typed) -> Type:
    expect(same_dtype(x, zero).itemsize == 1 and scale.dtype == F32, "needs bytes and a float32 scale")
    expect(joint_shape([x.shape, scale.shape, zero.shape]) == x.shape, "the parameters stretch the bytes")
    return Type(F32, x.shape)


def _dequantize(x: Array, scale: Array, zero: Array) -> Array:
    return np.asarray((x.astype(F32) - zero.astype(F32)) * scale)


PRIMITIVES = (Primitive("dequantize", Kind.KERNEL, _infer, _dequantize, deferred=True),)
