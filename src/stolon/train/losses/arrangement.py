"""NumPy's functions that make, reshape, index and join arrays, over `Value`s."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from stolon.core.dims import Dim, ceil_div, exact_quotient, maximum, minimum, product
from stolon.core.dtypes import BOOL, F32, DType
from stolon.ir import ops
from stolon.ir.graph import Builder, Value
from stolon.ir.primitive import expect
from stolon.train.losses.calls import as_axes, as_shape, as_size, promoted, raveled

_MASK = "a mask would give a size that depends on values. Use np.where, or where=mask in np.sum or np.mean"


def _size_of(x: Value, axis: int, fixed: int | None) -> Value:
    if fixed is not None:  # the loss has seen it as a plain number
        x.builder.assume.require_equal(x.shape[axis], fixed, f"axis {axis} has changed its size")
    return x.builder.sizes(x.shape[axis])


# Making


def _array(a: Value, dtype: DType | None = None, copy: Any = None) -> Value:
    return ops.cast(a, dtype or a.dtype)


def _full(shape: Any, fill_value: Value, dtype: DType | None = None) -> Value:
    return ops.broadcast_to(_array(fill_value, dtype), as_shape(shape))


def _full_like(a: Value, fill_value: Value, dtype: DType | None = None, *, shape: Any = None) -> Value:
    fill = _array(fill_value, dtype or a.dtype)
    return ops.broadcast_to(fill, a.shape if shape is None else as_shape(shape))


def _filled(fill: int, builder: Builder, shape: Any, dtype: DType | None = None) -> Value:
    return _full(shape, builder.constant(fill, F32), dtype)


def _filled_like(fill: int, a: Value, dtype: DType | None = None, *, shape: Any = None) -> Value:
    return _full_like(a, a.builder.constant(fill, F32), dtype, shape=shape)


def _arange(builder: Builder, *ends: Any, dtype: DType | None = None) -> Value:
    start, stop, step = (*[0] * (len(ends) == 1), *map(as_size, ends), 1)[:3]
    expect(isinstance(step, int) and step > 0, "arange needs a fixed step above 0")
    return _array(ops.iota(builder, maximum(ceil_div(stop - start, step), 0)) * step + start, dtype)


def _eye(builder: Builder, N: Any, M: Any = None, k: int = 0, dtype: DType | None = None) -> Value:
    return ops.cast(ops.equal(_offsets(builder, as_shape([N, N if M is None else M])), k), dtype or F32)


def _offsets(builder: Builder, shape: Sequence[Dim]) -> Value:
    """How far each element of a matrix lies above the diagonal."""
    return ops.iota(builder, shape[-1], 1, 2) - ops.iota(builder, shape[-2], 0, 2)


def _triangle(sign: int, m: Value, k: int = 0) -> Value:
    expect(m.rank > 1, f"a triangle needs a matrix, not {m}")
    return ops.where((_offsets(m.builder, m.shape) - k) * sign >= 0, m, 0)


# Reshaping


def _reshape(a: Value, shape: Any) -> Value:
    sizes, count = as_shape(shape), product(a.shape)
    expect(sizes.count(-1) <= 1, "only one size can be -1")
    known = product(size for size in sizes if size != -1)
    rest = exact_quotient(count, known)
    return ops.reshape(a, [n if n != -1 else count // known if rest is None else rest for n in sizes])


def _transpose(a: Value, axes: Sequence[int] | None = None) -> Value:
    return ops.transpose(a, reversed(range(a.rank)) if axes is None else axes)


def _swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    first, second = ops.axis_of(axis1, a.rank), ops.axis_of(axis2, a.rank)
    return ops.transpose(a, [{first: second, second: first}.get(i, i) for i in range(a.rank)])


def _moveaxis(a: Value, source: int, destination: int) -> Value:
    expect(np.ndim(source) == 0, "moveaxis takes one axis at a time")
    return ops.move_axis(a, source, destination)


def _expand_dims(a: Value, axis: Any) -> Value:
    return ops.unsqueeze(a, *np.ravel(axis).tolist())


def _squeeze(a: Value, axis: Any = None) -> Value:
    """A free axis stays, even in a batch where its size is 1."""
    return ops.squeeze(a, *(i for i in as_axes(axis, a.rank) if axis is not None or a.shape[i] == 1))


def _broadcast_to(array: Value, shape: Any) -> Value:
    return ops.broadcast_to(array, as_shape(shape))


def _flip(m: Value, axis: Any = None) -> Value:
    for each in as_axes(axis, m.rank):
        m = ops.flip(m, each)
    return m


def _repeat(a: Value, repeats: Any, axis: int | None = None) -> Value:
    a, count = raveled(a) if axis is None else a, as_size(repeats)
    axis = ops.axis_of(axis or 0, a.rank)
    copies = ops.broadcast_to(ops.unsqueeze(a, axis + 1), (*a.shape[: axis + 1], count, *a.shape[axis + 1 :]))
    return ops.reshape(copies, ops.resized(a.shape, axis, a.shape[axis] * count))


# Joining and cutting


def _concatenate(arrays: Sequence[Value], axis: int | None = 0) -> Value:
    return ops.concat(promoted(*(map(raveled, arrays) if axis is None else arrays)), axis or 0)


def _stack(arrays: Sequence[Value], axis: int = 0) -> Value:
    return ops.stack(promoted(*arrays), axis)


def _split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    axis = ops.axis_of(axis, ary.rank)
    if isinstance(count := indices_or_sections, int):
        return ops.split(ary, axis, [ary.shape[axis] // count] * count)
    return [_sliced(ary, axis, slice(*ends)) for ends in pairwise([None, *indices_or_sections, None])]


def _roll(a: Value, shift: int, axis: int | None = None) -> Value:
    flat, along = raveled(a) if axis is None else a, ops.axis_of(axis or 0, max(a.rank, 1))
    size = flat.shape[along]
    sources = ops.apply("rem", ops.iota(a.builder, size) + -as_size(shift) % maximum(size, 1), size)
    return ops.reshape(ops.gather(flat, sources, axis=along), a.shape)


def _diff(a: Value, n: int = 1, axis: int = -1) -> Value:
    axis = ops.axis_of(axis, a.rank)
    for _ in range(n):
        a = _sliced(a, axis, slice(1, None)) - _sliced(a, axis, slice(-1))
    return a


# Indexing


def _getitem(x: Value, key: Any) -> Value:
    parts = [_as_index(x.builder, part) for part in (key if isinstance(key, tuple) else [key])]
    arrays = [i for i, part in enumerate(parts) if isinstance(part, Value)]
    are_neighbours = not arrays or arrays[-1] - arrays[0] == len(arrays) - 1
    spare = x.rank - sum(part is not None and part is not ... for part in parts)
    expect(spare >= 0 and parts.count(...) <= 1, f"{x} has too few axes for these indices")
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * spare
    for axis, part in enumerate(parts):
        if not isinstance(part, Value):
            x = ops.unsqueeze(x, axis) if part is None else _sliced(x, axis, part)
    if not (axes := [axis for axis, part in enumerate(parts) if isinstance(part, Value)]):
        return x
    if not are_neighbours:  # NumPy then puts the indices' axes first
        x = ops.transpose(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
    return ops.gather(x, *(parts[axis] for axis in axes), axis=axes[0] if are_neighbours else 0)


def _as_index(builder: Builder, part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    index = part if isinstance(part, Value) else builder.constant(part)
    expect(index.dtype != BOOL, _MASK)
    return index


def _sliced(x: Value, axis: int, part: slice) -> Value:
    size, step = x.shape[axis], 1 if part.step is None else as_size(part.step)
    expect(isinstance(step, int) and step != 0, "a slice needs a fixed step other than 0")
    assert isinstance(step, int)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def place(given: Any, default: Dim) -> Dim:
        if given is None:
            return default
        end = as_size(given)
        end = end if x.builder.assume.at_most(0, end) else end + size
        return minimum(maximum(end, low), high)

    start, stop = place(part.start, low if step > 0 else high), place(part.stop, high if step > 0 else low)
    count = maximum(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
    return ops.sliced(x, axis, start, count, step)


def _take(a: Value, indices: Value, axis: int | None = None) -> Value:
    return ops.gather(raveled(a) if axis is None else a, indices, axis=axis or 0)


def _take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Value:
    arr = raveled(arr) if axis is None else arr
    expect(arr.rank == indices.rank, f"take_along_axis needs equal ranks, not {arr} and {indices}")
    along = ops.axis_of(axis or 0, arr.rank)
    others = (ops.iota(arr.builder, size, i, arr.rank) for i, size in enumerate(arr.shape))
    return ops.gather(arr, *(indices if i == along else other for i, other in enumerate(others)))


def _diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    pair = [ops.axis_of(axis1, a.rank), ops.axis_of(axis2, a.rank)]
    a = ops.transpose(a, [*(axis for axis in range(a.rank) if axis not in pair), *pair])
    top, left = max(-offset, 0), max(offset, 0)
    steps = ops.iota(a.builder, maximum(minimum(a.shape[-2] - top, a.shape[-1] - left), 0))
    return ops.gather(a, steps + top, steps + left, axis=a.rank - 2)


def _diag(v: Value) -> Value:
    return _diagonal(v) if v.rank != 1 else ops.where(ops.equal(_offsets(v.builder, v.shape * 2), 0), v, 0)


def _trace(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    return ops.reduce(_diagonal(a, offset, axis1, axis2), "add", [-1], keepdims=False)


_VIEWS: dict[str, Callable[..., Any]] = {
    "getitem": _getitem,
    "asarray": _array,
    "reshape": _reshape,
    "ravel": raveled,
    "transpose": _transpose,
    "swapaxes": _swapaxes,
    "matrix_transpose": partial(_swapaxes, axis1=-1, axis2=-2),
    "moveaxis": _moveaxis,
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "broadcast_to": _broadcast_to,
    "flip": _flip,
    "split": _split,
    "diagonal": _diagonal,
    "diag": _diag,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_VIEWS,
    "size_of": _size_of,
    "array": _array,
    "astype": _array,
    "copy": _array,
    "flatten": raveled,
    "full": _full,
    "full_like": _full_like,
    **{name: partial(_filled, fill) for fill, name in enumerate(("zeros", "ones"))},
    **{f"{name}_like": partial(_filled_like, fill) for fill, name in enumerate(("zeros", "ones"))},
    "arange": _arange,
    "eye": _eye,
    "triu": partial(_triangle, 1),
    "tril": partial(_triangle, -1),
    "repeat": _repeat,
    "concatenate": _concatenate,
    "stack": _stack,
    "roll": _roll,
    "diff": _diff,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "trace": _trace,
}


def may_be_view(
    function: str, arguments: Sequence[Any], keywords: Mapping[str, Any], is_array: Callable[[Any], bool]
) -> bool:
    """Whether NumPy's result may share the memory of the first argument."""
    if function == "getitem":
        key = arguments[1]
        return not any(map(is_array, key if type(key) is tuple else [key]))
    return function in _VIEWS or not keywords.get("copy", True)
