"""How the attention kernels multiply their operands."""

from typing import NamedTuple

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, least, select
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.tile import FLOATS, Operands, Tile
from stolon.core.dtypes import F32, I64


class Matrix(NamedTuple):
    """The left side of a matmul, read where it lies."""

    start: CpuPointer
    rows: Index
    across: Index  # the distance between rows
    depth: Index
    along: Index  # the distance between a row's elements


def multiply(
    k: CpuKernel,
    tile: Tile,
    left: Matrix,
    panel: CpuPointer,
    out: CpuPointer,
    resume: Index,
    ahead: Index = 0,
    pace: int = 0,
) -> None:
    """The first tile prefetches `pace` bytes from `ahead` on at each step."""
    table = k.scratch(I64, tile.shape.table_width)
    with k.loop(0, left.rows, tile.shape.rows) as top:
        rows = k.vector(range(tile.shape.table_width), I64) + top
        table.store(rows * (left.across * F32.itemsize) + left.start.address)
        sums = out + top * (tile.sums_pitch or tile.shape.width)
        shared = (least(left.rows - top, tile.shape.rows), table.address, 1, 0, left.depth, left.along)
        fetched = ahead, select(top.equals(0), pace, 0)
        tile.call(k, Operands(*shared, panel.address, sums.address, resume, *fetched))


def multiply_into_lanes(
    k: CpuKernel, left: Matrix, panel: CpuPointer, pitch: Index, out: CpuPointer, resume: Index
) -> None:
    """`panel` and `out` have rows of `pitch` lanes, one for each query."""
    step = left.along if isinstance(left.along, int) else None
    largest = FLOATS.largest_tile(k.target)
    for vectors in range(1, largest.vectors + 1):
        if isinstance(pitch, Reg) or pitch == vectors * k.lanes:
            with k.when(k.index(pitch).equals(vectors * k.lanes)):
                tile = Tile(FLOATS, largest._replace(vectors=vectors), step, streams=False)
                multiply(k, tile, left, panel, out, resume)
