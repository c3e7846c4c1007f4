"""Lowers the primitives that fuse: elementwise work, views, indexing and reductions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import Lazy, likely, typical
from stolon.codegen.expressions.terms import (
    Access,
    Apply,
    Buffer,
    Literal,
    Lookup,
    Reduce,
    Term,
    accesses,
    cost,
    walk,
)
from stolon.codegen.schedule.narrowing import narrowest_exact
from stolon.codegen.schedule.schedule import Schedule, TableLookup
from stolon.core.dims import Dim, Shape, bounds, product
from stolon.core.dtypes import BOOL, I64, U8, Array, DType, is_float, is_native
from stolon.ir.graph import Node
from stolon.ir.ops import resized
from stolon.ir.primitive import joint_shape
from stolon.program.program import CPU, LOOKUP
from stolon.storage import pieces

LARGEST_TERM = 96  # bounds a kernel's size, and with it the time to compile
CHEAP = 8  # work up to this many instructions is repeated rather than stored
SMALLEST_TABLE, SHORTEST_ROW = 2 << 20, 64  # bytes
MANY_PIXELS = 700


def constant(array: Array) -> Lazy:
    if array.size != 1 or not is_native(array.dtype):
        return Lazy.constant(array)
    number = array.astype(float).item() if is_float(array.dtype) else array.item()
    return Lazy(array.shape, Literal(array.dtype, number))


def sizes(dims: Shape, shape: Shape, dtype: DType) -> Lazy:
    still = (0,) * len(shape)
    position = replace(Lazy.dense(Buffer(I64, len(dims)), shape).access, buffer=None)

    def choose(start: int, stop: int) -> Term:
        if stop - start == 1:
            return Access(None, dims[start], still)
        middle = (start + stop) // 2
        is_before = Apply(BOOL, "lt", (position, Literal(I64, middle)))
        return Apply(I64, "where", (is_before, choose(start, middle), choose(middle, stop)))

    return Lazy(shape, Apply(dtype, "cast", (choose(0, len(dims)),)))


def iota(size: Dim) -> Lazy:
    return Lazy((size,), Access(None, 0, (0 if size == 1 else 1,)))


def elementwise(schedule: Schedule, op: str, operands: list[Lazy], dtype: DType) -> Lazy:
    shape = joint_shape([operand.shape for operand in operands])
    operands = _within_room(schedule, [broadcast(schedule, _compact(x), shape) for x in operands])
    if sweep := next((operand.sweep for operand in operands if operand.sweep), ()):
        fusable = [x.sweep in ((), sweep) and not schedule.awaited(x) for x in operands]
        operands = [x if ok else schedule.store(x) for x, ok in zip(operands, fusable, strict=True)]
    return _bounded(schedule, Lazy(shape, Apply(dtype, op, tuple(x.term for x in operands)), sweep))


def convert_narrow(schedule: Schedule, node: Node, value: Lazy) -> Lazy:
    """A narrow format is decoded by a table of all its values. Its tensors are always dense, for NumPy."""
    dtype = node.output.dtype
    if node.op == "cast" and is_native(dtype):
        (table,) = node.primitive.run([np.arange(256, dtype=U8).view(value.dtype)], node.attrs)
        codes = Apply(I64, "cast", (Apply(U8, "bitcast", (value.term,)),))
        return gather(schedule, Lazy.constant(table), Lazy(value.shape, codes), axis=0)
    result = Lazy(value.shape, Apply(dtype, node.op, (flat(schedule, value).term,)))
    return result if is_native(dtype) else schedule.arrange(result, range(len(result.shape)))


def _compact(operand: Lazy) -> Lazy:
    """A large constant is read in 16 bits if it is exact in those, as a half-float model's weights are."""
    if not (operand.is_constant and operand.is_dense()):
        return operand
    weights = operand.array()
    if (stored := narrowest_exact(weights)) == operand.dtype:
        return operand
    buffer = Buffer(stored, weights.size, lambda: pieces.elementwise(lambda x: x.astype(stored), weights))
    return Lazy(operand.shape, Apply(operand.dtype, "cast", (Lazy.dense(buffer, operand.shape).term,)))


def _within_room(schedule: Schedule, operands: list[Lazy]) -> list[Lazy]:
    """Stores the largest first, until one kernel can take the arguments of all."""
    while not schedule.backend.has_room_for([x.term for x in operands]):
        computed = [x for x in operands if isinstance(x.term, Apply | Reduce)]
        if not computed:
            break
        largest = max(computed, key=lambda x: len(walk(x.term)))
        stored = schedule.store(largest)
        operands = [stored if x is largest else x for x in operands]
    return operands


def _bounded(schedule: Schedule, value: Lazy) -> Lazy:
    """Whatever makes a term grow ends with this."""
    return value if len(walk(value.term)) <= LARGEST_TERM else schedule.store(value)


def broadcast(schedule: Schedule, value: Lazy, shape: Shape) -> Lazy:
    """Stores first what would otherwise be computed over and over."""
    if value.shape == shape:
        return value
    grown = {(axis, size) for axis, size in enumerate(shape) if size != value.shape[axis]}
    if not grown <= set(value.sweep) and not is_cheap(schedule, value):
        value = schedule.store(value)
    return value.broadcast(shape)


def is_cheap(schedule: Schedule, value: Lazy) -> bool:
    if value.sweep or schedule.awaited(value) or any(access.lookups for access in accesses(value.term)):
        return False
    return cost(value.term) <= CHEAP


def view(schedule: Schedule, node: Node, value: Lazy) -> Lazy:
    if node.op == "reshape":
        return schedule.reshape(value, node.attrs["shape"])
    if node.op == "transpose":
        return value.transpose(node.attrs["order"])
    if node.op == "broadcast":
        return broadcast(schedule, value, node.attrs["shape"])
    if node.op == "windows":  # they overlap, so work on each element would be repeated
        return schedule.store(value).windows(**node.attrs)
    return flat(schedule, value).slice(**node.attrs)


def reduce(schedule: Schedule, value: Lazy, *, combine: str, axes: tuple[int, ...]) -> Lazy:
    if line := _outer_lines(schedule, value, axes):
        value = reduce(schedule, value, combine=combine, axes=tuple(x for x in axes if x not in line))
        return reduce(schedule, schedule.store(value), combine=combine, axes=line)
    sweep = tuple((axis, value.shape[axis]) for axis in axes)
    if value.sweep not in ((), sweep) or schedule.awaited(value):
        value = schedule.store(value)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))
    return _bounded(schedule, Lazy(shape, Reduce(value.dtype, combine, value.term), sweep))


def _outer_lines(schedule: Schedule, value: Lazy, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The axis to leave for a second launch, if this pools a large image whose channels are last.

    Each line is then read in order, by the thread that wrote it.
    """
    order = [axis for axis in value.natural_order() if value.shape[axis] != 1]
    swept = [axis for axis in order if axis in axes]
    if len(swept) < 2 or order[-1] in axes or value.sweep or schedule.backend.device != CPU:
        return ()
    return (swept[0],) if likely(product(value.shape[axis] for axis in swept)) >= MANY_PIXELS else ()


def gather(schedule: Schedule, data: Lazy, *indices: Lazy, axis: int) -> Lazy:
    data = schedule.store(data)
    if axis == 0 and len(indices) == 1 and _is_lookup(schedule, data, indices[0]):
        return _look_up(schedule, data, indices[0])
    return _bounded(schedule, _indexed(schedule, data, indices, axis))


def _is_lookup(schedule: Schedule, table: Lazy, indices: Lazy) -> bool:
    """In a large table, or in one that goes with it, as the scales of a quantised table do."""
    if not (table.is_constant and table.is_dense()) or 0 in (*table.shape, *indices.shape):
        return False
    row, rows = typical(product(table.shape[1:])) * table.dtype.itemsize, typical(table.shape[0])
    return indices in schedule.lookup_indices or (row >= SHORTEST_ROW and row * rows >= SMALLEST_TABLE)


def _look_up(schedule: Schedule, table: Lazy, indices: Lazy) -> Lazy:
    """In a launch of its own, which a memory limit replaces with reads of just those rows from disk."""
    if indices not in schedule.lookup_indices:
        schedule.lookup_indices[indices] = schedule.dense(indices)
    indices = schedule.lookup_indices[indices]
    rows = _indexed(schedule, table, (indices,), 0)
    if indices.is_constant:
        return rows
    result = Lazy.empty(rows.dtype, rows.shape)
    schedule.lookups[len(schedule.steps)] = TableLookup(table, indices.buffer, result.buffer)
    schedule.launch(LOOKUP, schedule.backend.pointwise, Assignment.of(rows, result))
    return result


def _indexed(schedule: Schedule, data: Lazy, indices: tuple[Lazy, ...], axis: int) -> Lazy:
    """An access whose position is itself a term, so that it fuses like any other."""
    access, end = data.access, axis + len(indices)
    picked = joint_shape([index.shape for index in indices])
    shape = (*data.shape[:axis], *picked, *data.shape[end:])
    offset, lookups = access.offset, []
    strides = [*access.strides[:axis], *[0] * len(picked), *access.strides[end:]]
    for index, extent, stride in zip(indices, data.shape[axis:end], access.strides[axis:end], strict=True):
        placed = schedule.reshape(index, (1,) * axis + index.shape + (1,) * (len(data.shape) - end))
        position = broadcast(schedule, flat(schedule, placed), shape).term
        if isinstance(position, Access) and _counts_within(position, shape, extent):
            offset = offset + position.offset * stride
            strides = [own + step * stride for own, step in zip(strides, position.strides, strict=True)]
        else:
            lookups.append(Lookup(position, extent, stride, schedule.origin))
    return Lazy(shape, Access(data.buffer, offset, tuple(strides), tuple(lookups)))


def _counts_within(position: Access, shape: Shape, extent: Dim) -> bool:
    """Whether an index is an iota that is sure to be in range, and so just a stride."""
    if position.buffer is not None or any(bounds(dim)[0] < 0 for dim in (position.offset, *position.strides)):
        return False
    last = position.offset + sum(
        (size - 1) * step for size, step in zip(shape, position.strides, strict=True)
    )
    return bounds(extent - 1 - last)[0] >= 0


def scatter(
    schedule: Schedule, data: Lazy, updates: Lazy, *indices: Lazy, axis: int, combine: str | None
) -> Lazy:
    result = Lazy.empty(data.dtype, data.shape)
    schedule.assign(data, result)
    work = Assignment.of(flat(schedule, updates), _indexed(schedule, result, indices, axis))
    schedule.launch("scatter", schedule.backend.scatter, work, combine)
    return result


def cumulate(schedule: Schedule, value: Lazy, *, combine: str, axis: int) -> Lazy:
    result = Lazy.empty(value.dtype, value.shape)
    work = Assignment.of(flat(schedule, value), result)
    schedule.launch("cumulate", schedule.backend.cumulate, work, combine, axis)
    return result


def concat(schedule: Schedule, *parts: Lazy, axis: int, order: list[int] | None = None) -> Lazy:
    """Each part is computed straight into its place."""
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    order = order or max(parts, key=lambda part: typical(part.shape[axis])).natural_order()
    result = Lazy.empty(parts[0].dtype, shape, order)
    start: Dim = 0
    for part in parts:
        schedule.assign(part, result.narrow(axis, start, part.shape[axis]))
        start = start + part.shape[axis]
    return result


def pad(
    schedule: Schedule,
    value: Lazy,
    fill: Lazy,
    *,
    pads: tuple[tuple[Dim, Dim], ...],
    order: Sequence[int] = (),
) -> Lazy:
    shape = tuple(low + size + high for size, (low, high) in zip(value.shape, pads, strict=True))
    result = Lazy.empty(value.dtype, shape, order or value.natural_order())
    fill = schedule.reshape(fill if is_cheap(schedule, fill) else schedule.store(fill), (1,) * len(shape))
    inside = result
    for axis, (size, (low, high)) in enumerate(zip(value.shape, pads, strict=True)):
        for border in (inside.narrow(axis, 0, low), inside.narrow(axis, low + size, high)):
            schedule.assign(fill.broadcast(border.shape), border)
        inside = inside.narrow(axis, low, size)
    schedule.assign(value, inside)
    return result


def flat(schedule: Schedule, value: Lazy) -> Lazy:
    """`value` as plain elementwise work."""
    return schedule.store(value) if value.sweep or schedule.awaited(value) else value
