"""Stores a tied table once: its lookups read the columns of the matmul that has packed the same values.

That matmul usually comes last, so the lookups are written again once the whole graph has been lowered.
"""

from typing import Any

import numpy as np

from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Access, Apply, Buffer, Cursor, Literal, Lookup
from stolon.codegen.schedule.schedule import KernelStep, PackedTable, Schedule, TableLookup
from stolon.core.dims import product
from stolon.core.dtypes import BOOL, F32, I64, U32, Array
from stolon.program.program import LOOKUP
from stolon.storage.pieces import pieces, release


def share_tied_tables(schedule: Schedule) -> None:
    steps, schedule.steps = schedule.steps, []
    copies: dict[tuple[Buffer, Buffer], Buffer] = {}  # a column has both the levels and their scales
    for position, step in enumerate(steps):
        lookup = schedule.lookups.get(position)
        packed = lookup and next((x for x in schedule.packed_tables if _holds(x, lookup.table)), None)
        if not (lookup and packed):
            schedule.steps.append(step)
            continue
        assert isinstance(step, KernelStep)
        schedule.origin, schedule.backend = step.origin, step.backend
        if (key := (packed.panels, lookup.indices)) not in copies:
            copies[key] = _copy_columns(schedule, packed, lookup)
        if copies[key] is not lookup.result:
            _convert(schedule, packed, copies[key], lookup)


def _holds(packed: PackedTable, table: Lazy) -> bool:
    """To the last bit. So it does not matter how the model ties them, or whether it has two copies."""
    is_alike = (packed.shape[0], product(packed.shape)) == (table.shape[0], product(table.shape))
    if not is_alike or not np.can_cast(table.dtype, (values := packed.values()).dtype):
        return False
    bits = f"u{values.itemsize}"
    for box, piece in pieces(table.array().reshape(values.shape)):
        wide = piece.astype(values.dtype, copy=False)
        is_same = np.array_equal(wide.view(bits), values[box].view(bits))
        release(values[box])
        if not is_same or (packed.panels.dtype == F32 and are_subnormal(wide).any()):  # packing lifts those
            release(piece)
            return False
    return True


def are_subnormal(weights: Array) -> Array:
    return np.asarray((weights.view(U32) & 0x7FFFFFFF) - np.uint32(1) < 0x7FFFFF)


def _copy_columns(schedule: Schedule, packed: PackedTable, lookup: TableLookup) -> Buffer:
    """As they are stored, so that a memory limit can read them from disk instead."""
    panels, width, rows, count = packed.panels, packed.width, packed.shape[0], lookup.indices.count
    length = typical(panels.count) // (-(-rows // width) * width)
    index, origin = Lazy.dense(lookup.indices, (count, 1)).term, schedule.origin
    is_negative = Apply(BOOL, "lt", (index, Literal(I64, 0)))
    from_front = Apply(I64, "where", (is_negative, Apply(I64, "add", (index, Literal(I64, rows))), index))
    panel = Apply(I64, "div", (from_front, Literal(I64, width)))
    # Column i starts at i + panel * (length - 1) * width. Both moves have the check of a plain lookup.
    moves = Lookup(index, rows, 1, origin), Lookup(panel, rows, (length - 1) * width, origin)
    columns = Lazy((count, length), Access(panels, 0, (0, width * (length > 1)), moves))
    is_final = (lookup.result.dtype, lookup.result.count) == (panels.dtype, count * length)
    copy = lookup.result if is_final else Buffer(panels.dtype, count * length)
    work, pointwise = Assignment.of(columns, Lazy.dense(copy, columns.shape)), schedule.backend.pointwise

    def write(k: Any) -> None:
        k.panel_width = width
        pointwise(k, work)

    schedule.launch(LOOKUP, write)
    return copy


def _convert(schedule: Schedule, packed: PackedTable, columns: Buffer, lookup: TableLookup) -> None:
    (_, blocks, block), count = packed.shape, lookup.indices.count
    size = columns.count * columns.dtype.itemsize // packed.dtype.itemsize
    viewed = Cursor(packed.dtype, size, whole=columns, start=0, step=0)
    values = Lazy.dense(viewed, (count, blocks, packed.pitch)).narrow(2, packed.start, block)
    result = Lazy.dense(lookup.result, values.shape)
    schedule.assign(Lazy(values.shape, Apply(result.dtype, "cast", (values.term,))), result)
