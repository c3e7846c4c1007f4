"""Views. Kernels read through strides, so these launch nothing."""

from typing import Any

import numpy as np

from stolon.core.dims import Shape
from stolon.core.dtypes import Array
from stolon.ir.primitive import Kind, Primitive, Type, Typed, expect, joint_shape
from stolon.ir.window import Window


def _infer_transpose(x: Typed, *, order: tuple[int, ...]) -> Type:
    expect(sorted(order) == list(range(len(x.shape))), f"{order} is no order of {len(x.shape)} axes")
    return Type(x.dtype, tuple(x.shape[axis] for axis in order))


def _infer_slice(x: Typed, *, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> Type:
    expect(len(starts) == len(sizes) == len(steps) == len(x.shape), "a slice must cover every axis")
    return Type(x.dtype, sizes)


def _slice(x: Array, *, starts: tuple[int, ...], sizes: tuple[int, ...], steps: tuple[int, ...]) -> Array:
    onwards = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return np.asarray(onwards[tuple(map(slice, sizes))])


def _infer_broadcast(x: Typed, *, shape: Shape) -> Type:
    expect(joint_shape([x.shape, shape]) == shape, "a broadcast cannot shrink an axis")
    return Type(x.dtype, shape)


def _infer_windows(x: Typed, *, window: Window) -> Type:
    expect(set(window.pads) == {(0, 0)}, "a view cannot pad")
    return Type(x.dtype, (*x.shape[:2], *window.positions(x.shape[2:]), *window.sizes))


def _windows(x: Array, *, window: Window) -> Array:
    shape: Any = _infer_windows(x, window=window).shape
    strides: Any = window.unfolded(x.strides)
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)


PRIMITIVES = (
    Primitive(
        "reshape", Kind.VIEW, lambda x, *, shape: Type(x.dtype, shape), lambda x, *, shape: x.reshape(shape)
    ),
    Primitive("transpose", Kind.VIEW, _infer_transpose, lambda x, *, order: x.transpose(order)),
    Primitive("slice", Kind.VIEW, _infer_slice, _slice),
    Primitive("broadcast", Kind.VIEW, _infer_broadcast, lambda x, *, shape: np.broadcast_to(x, shape)),
    Primitive("windows", Kind.VIEW, _infer_windows, _windows),  # [N, C, ...] as [N, C, *positions, *taps]
)
