"""How the attention kernels multiply their operands."""

from typing import NamedTuple

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, least
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.tile import ADDRESSES, FLOATS, Operands, Tile, list_rows
from stolon.core.dtypes import I64

ROWS_AT_ONCE = 96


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
    """Meanwhile it prefetches `pace` bytes for each step of the depth, from `ahead` on."""
    table, height = k.scratch(I64, ROWS_AT_ONCE + ADDRESSES), tile.shape.rows
    with k.loop(0, left.rows, ROWS_AT_ONCE) as top:
        rows, sums = least(left.rows - top, ROWS_AT_ONCE), out + top * (tile.sums_pitch or tile.shape.width)
        list_rows(k, table, left.start + top * left.across, left.across, rows)
        operands = Operands(rows, table.address, left.depth, panel.address, sums.address, resume)
        shared = pace and pace // ((rows + (height - 1)) // height)
        tile.call(k, operands._replace(step=left.along, ahead=ahead, pace=shared))


def multiply_into_lanes(
    k: CpuKernel, left: Matrix, panel: CpuPointer, pitch: Index, out: CpuPointer, resume: Index
) -> None:
    """`panel` and `out` have rows of `pitch` lanes, one for each query."""
    step = left.along if isinstance(left.along, int) else None
    widest = FLOATS.largest_tile(k.target).width
    for shape in FLOATS.tiles(k.target):
        if shape.width <= widest and (isinstance(pitch, Reg) or pitch == shape.width):
            with k.when(k.index(pitch).equals(shape.width)):
                multiply(k, Tile(FLOATS, shape, step, streams=False), left, panel, out, resume)
