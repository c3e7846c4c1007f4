"""Elementwise work, copies and gathers: one loop nest in the order of the destination.

A unit is a tile of the two innermost axes. Where an operand lies transposed, the tile is square
enough for the lines that one row touches to serve the next rows too.
"""

from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.cpu.transpose import transpose
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import likely
from stolon.codegen.expressions.terms import Access, Buffer, Term, accesses
from stolon.core.dims import ceil_div, maximum, minimum
from stolon.core.dtypes import F32

TILE_ELEMENTS = 4096
TRANSPOSING_WIDTH, SHORTEST_TRANSPOSED, MOST_TRANSPOSED = 128, 8, 2


def pointwise(k: CpuKernel, assignment: Assignment) -> None:
    work = _nest(assignment)
    *outer, height, width = work.shape
    transposes = any(access.buffer and access.strides[-1] not in (0, 1) for access in accesses(work.value))
    tile_width = minimum(width, TRANSPOSING_WIDTH if transposes and height != 1 else TILE_ELEMENTS)
    tile_height = maximum(minimum(height, TILE_ELEMENTS // maximum(tile_width, k.lanes)), 1)
    grid = [*outer, ceil_div(height, tile_height), ceil_div(width, maximum(tile_width, 1))]
    lanes = 1 if width == 1 else k.lanes
    cost = tile_height * ceil_div(tile_width, lanes) * (work.cost + 6 + 8 * transposes)

    with k.overwriting(work.in_place()), k.share(grid, cost) as (*indices, row_block, column_block):
        top, rows = k.block(row_block, tile_height, height)
        left, columns = k.block(column_block, tile_width, width)
        pitch, turned = ceil_div(tile_width, k.lanes) * k.lanes, {}
        for access in _crosswise(work):
            turned[access] = k.scratch(F32, (tile_height + k.lanes) * pitch)
            corner, across = k.element(access, [*indices, top, left]), access.strides[-1]
            transpose(k, corner, k.size(across), columns, rows, turned[access], k.size(pitch))
        with k.loop(0, rows) as row:

            def step(column: Index, mask: Reg | None) -> None:
                given: dict[Term | Buffer, Reg] = {
                    x: (tile + (row * k.size(pitch) + column)).load(lanes) for x, tile in turned.items()
                }
                VectorPoint(k, [*indices, top + row, left + column], lanes, mask, given=given).assign(work)

            k.each_vector(columns, step, lanes, whole=width % lanes == 0)


def _crosswise(work: Assignment) -> list[Access]:
    """The operands that are worth transposing a tile at a time, in registers."""
    if min(map(likely, work.shape[-2:])) < SHORTEST_TRANSPOSED:
        return []
    stored = (x for x in accesses(work.value) if x.dtype == F32 and not x.lookups)
    return [x for x in stored if x.strides[-2] == 1 and x.strides[-1] not in (0, 1)][:MOST_TRANSPOSED]


def _nest(assignment: Assignment) -> Assignment:
    """At least two axes, of which the last is the one to vectorise."""
    work = assignment.in_memory_order()
    *outer, last = range(len(work.shape))
    if not outer:
        padded = work.pair.reshape((1, *work.shape))
        assert padded is not None
        return Assignment(padded)
    order = [*outer, last]
    if work.shape[last] in (2, 3) and work.shape[outer[-1]] not in (2, 3):  # too short to fill a vector
        order[-2:] = last, outer[-1]
    elif len(outer) > 1:  # tile the axis along which a transposed operand is contiguous
        crossing = (a.strides.index(1) for a in accesses(work.value) if a.buffer and 1 in a.strides[:-1])
        order.insert(-1, order.pop(next(crossing, outer[-1])))
    return Assignment(work.pair.transpose(order))
