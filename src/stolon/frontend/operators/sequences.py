"""Sequences and optionals. SequenceMap is the standard's own body, a Loop."""

from collections.abc import Sequence
from typing import Any

import onnx

from stolon.core.dims import Dim, product
from stolon.core.dtypes import I64, is_integer
from stolon.frontend.containers import AnyValue, Boxed, Items, TypeHint, hint_of, host
from stolon.frontend.model_file import dtype_of
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import Mismatch, expect, same_dtype
from stolon.ir.primitives.sequences import position_in
from stolon.ir.reading import read_dims

MOST_ITEMS = 128  # a split into more parts is left to the run, since each part may cost a kernel


@operator("SequenceEmpty", since=11)
def empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Items:
    return Items((), TypeHint(dtype_of(dtype)))


@operator("SequenceConstruct", since=11)
def construct(first: Value, *others: Value) -> Items:
    same_dtype(first, *others)
    return Items((first, *others), hint_of(first).without_sizes())


@operator("SequenceLength", since=11)
def length(context: Context, sequence: Items | Boxed) -> AnyValue:
    if isinstance(sequence, Items):
        return context.builder.constant(len(sequence.values), I64)
    return host(context.builder, "sequence_length", [sequence], [TypeHint(I64, ())])[0]


@operator("SequenceAt", since=11)
def at(context: Context, sequence: Items | Boxed, position: Value) -> AnyValue:
    _check(position)
    if isinstance(sequence, Items) and position.array is not None:
        return sequence.values[_index(sequence, position.array.item())]
    return host(context.builder, "sequence_at", [sequence, position], [sequence.element])[0]


@operator("SequenceInsert", since=11)
def insert(context: Context, sequence: Items | Boxed, x: Value, position: Value | None = None) -> AnyValue:
    _check(position)
    element = hint_of(x).without_sizes()
    if isinstance(sequence, Items) and (position is None or position.array is not None):
        items = sequence.values
        same_dtype(x, *items[:1])
        index = len(items) if position is None else _index(sequence, read_dims(position)[0], inserting=True)
        return Items((*items[:index], x, *items[index:]), element)
    operands = [sequence, x] if position is None else [sequence, x, position]
    return host(context.builder, "sequence_insert", operands, [TypeHint.sequence(element)])[0]


@operator("SequenceErase", since=11)
def erase(context: Context, sequence: Items | Boxed, position: Value | None = None) -> AnyValue:
    _check(position)
    position = context.builder.constant(-1, I64) if position is None else position
    if isinstance(sequence, Items) and position.array is not None:
        index = _index(sequence, position.array.item())
        return Items(sequence.values[:index] + sequence.values[index + 1 :], sequence.element)
    return host(context.builder, "sequence_erase", [sequence, position], [hint_of(sequence)])[0]


@operator("SplitToSequence", since=11)
def split(x: Value, sizes: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> AnyValue:
    axis, squeeze = ops.axis_of(axis, x.rank), sizes is None and not keepdims
    sizes = x.builder.constant(1, I64) if sizes is None else sizes
    expect(is_integer(sizes.dtype) and sizes.rank < 2, f"the sizes are a scalar or a list, not {sizes}")
    element = TypeHint(x.dtype, (None,) * (x.rank - squeeze))
    if (lengths := _known_parts(x.shape[axis], sizes)) is not None:
        parts = ops.split(x, axis, lengths)
        return Items(tuple(ops.squeeze(part, axis) if squeeze else part for part in parts), element)
    longest = None if sizes.array is None else int(sizes.array.max())
    attrs = {"axis": axis, "squeeze": squeeze, "longest": longest}
    return host(x.builder, "split_to_sequence", [x, sizes], [TypeHint.sequence(element)], **attrs)[0]


def _known_parts(whole: Dim, sizes: Value) -> Sequence[Dim] | None:
    if sizes.rank == 1:
        return read_dims(sizes) if isinstance(sizes.shape[0], int) and sizes.shape[0] <= MOST_ITEMS else None
    if sizes.array is None or not isinstance(whole, int):
        return None
    size = sizes.array.item()
    expect(size > 0, f"the size of a part must be positive, not {size}")
    starts = range(0, whole, size)
    return [min(size, whole - start) for start in starts] if len(starts) <= MOST_ITEMS else None


@operator("ConcatFromSequence", since=11)
def concat(context: Context, sequence: Items | Boxed, *, axis: int, new_axis: int = 0) -> AnyValue:
    if isinstance(sequence, Items):
        expect(bool(sequence.values), "the sequence is empty")
        return (ops.stack if new_axis else ops.concat)(sequence.values, axis)
    dtype, shape = sequence.element.dtype, sequence.element.shape
    result = TypeHint(dtype, None if shape is None else (None,) * (len(shape) + bool(new_axis)))
    return host(context.builder, "join_sequence", [sequence], [result], axis=axis, new_axis=bool(new_axis))[0]


@operator("Optional", since=15)
def optional(element: AnyValue = None, **_type: Any) -> AnyValue:
    return element


@operator("OptionalHasElement", since=15)
def has_element(context: Context, element: AnyValue = None) -> Value:
    return context.builder.constant(element is not None)


@operator("OptionalGetElement", since=15)
def get_element(element: AnyValue) -> AnyValue:
    expect(element is not None, "the optional is empty")
    return element


def _check(position: Value | None) -> None:
    if position is not None:
        expect(is_integer(position.dtype), f"a position is an integer, not {position}")
        position.builder.assume.require_equal(product(position.shape), 1, "a position is one integer")


def _index(sequence: Items, position: Any, *, inserting: bool = False) -> int:
    try:
        return position_in(len(sequence.values), position, inserting=inserting)
    except IndexError as error:
        raise Mismatch(str(error)) from error
