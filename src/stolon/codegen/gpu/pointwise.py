"""Elementwise work, copies and gathers: a thread for each element, in the order of the destination.

An operand that lies transposed is read along its own rows, and turned in local memory.
"""

from stolon.codegen.builder.pointer import register_dtype
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import typical
from stolon.codegen.expressions.terms import Access, accesses
from stolon.codegen.gpu.kernel import WARP, GpuKernel
from stolon.codegen.gpu.point import ThreadPoint
from stolon.core.dims import ceil_div

TILE = WARP
PITCH = TILE + 1  # puts the elements of a column in different banks
MOST_TILES = 3  # as many as local memory holds, of 64-bit elements
SHORTEST_SIDE = 8  # below this most of a tile's threads would idle, and the cache does the turning


def pointwise(k: GpuKernel, assignment: Assignment) -> None:
    work = assignment.in_memory_order()
    with k.overwriting(work.in_place()):
        if k.largest_group >= TILE and (turned := _with_crossing_axis(work)):
            _in_tiles(k, turned)
        else:
            with k.threads(work.shape) as indices:
                ThreadPoint(k, indices).assign(work)


def _crossing(work: Assignment, axis: int) -> list[Access]:
    """The operands that are contiguous along `axis`, and not along the last one."""
    reads = (x for x in accesses(*(value for _, value in work.stores)) if x.buffer and not x.lookups)
    return [x for x in reads if x.strides[axis] == 1 and x.strides[-1] not in (0, 1)]


def _with_crossing_axis(work: Assignment) -> Assignment | None:
    """With the axis along which a transposed operand is contiguous next to last, if there is one."""
    *outer, last = range(len(work.shape))
    for axis in outer:
        side = min(typical(work.shape[axis]), typical(work.shape[last]))
        if side >= SHORTEST_SIDE and _crossing(work, axis):
            return Assignment(work.pair.transpose([*(other for other in outer if other != axis), axis, last]))
    return None


def _in_tiles(k: GpuKernel, work: Assignment) -> None:
    *outer, height, width = work.shape
    *indices, row_block, column_block = k.groups(
        [*outer, ceil_div(height, TILE), ceil_div(width, TILE)], k.largest_group
    )
    top, left, lane, warp = row_block * TILE, column_block * TILE, k.thread % TILE, k.thread // TILE
    tiles = {x: k.local(register_dtype(x.dtype), TILE * PITCH) for x in _crossing(work, -2)[:MOST_TILES]}

    with k.loop(0, TILE, k.grain // TILE, unroll=True) as step:
        row, column = top + lane, left + warp + step
        point = ThreadPoint(k, [*indices, row, column], mask=k.within(row, height) & k.within(column, width))
        for access, tile in tiles.items():
            tile[(warp + step) * PITCH + lane] = point.value(access)
    k.barrier()
    with k.loop(0, TILE, k.grain // TILE) as step:
        row, column = top + warp + step, left + lane
        with k.when(k.within(row, height) & k.within(column, width)):
            turned = lane * PITCH + warp + step
            point = ThreadPoint(k, [*indices, row, column], given={x: tiles[x][turned] for x in tiles})
            point.assign(work)
