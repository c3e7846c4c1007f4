"""Dot and convolution, which are one kernel: a convolution's rows are its output pixels, read in place.

A unit is a block of rows by a few panels of columns. It runs register tiles down the block, a chunk of
the depth at a time, and prefetches the next chunk of weights meanwhile. The depth is never split
between threads, so every sum has one order.
"""

from stolon.codegen.builder.values import Index, least, select
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.blocking import choose_blocking
from stolon.codegen.cpu.matmul.packing import Packer
from stolon.codegen.cpu.matmul.panels import PanelReader, Panels
from stolon.codegen.cpu.matmul.rows import Rows
from stolon.codegen.cpu.matmul.tile import Operands, Tile
from stolon.codegen.formats.format import is_worth_dividing
from stolon.core.dims import Dim, ceil_div, product
from stolon.core.dtypes import I64


def matmul(k: CpuKernel, epilogue: RowEpilogue, left: Rows, right: Panels, grouped: bool) -> None:
    """The results of a batch lie one below another, or side by side if they are `grouped`."""
    batch, rows, columns = left.data.shape[: left.batch_rank], product(left.extents), right.matrix.shape[-1]
    depth, step = left.data.shape[-1] // right.format.factors, left.data.access.strides[-1]
    short = depth if isinstance(depth, int) and 0 < depth < 8 else None
    known_step = step if isinstance(step, int) else None
    tile = Tile(right.format.unpacked, right.tile, known_step, short, crosswise=left.is_crosswise)
    dtype, (height, vectors, lanes) = right.format.dtype, right.tile
    width, table_width = right.tile.width, right.tile.table_width
    k.flops = 2 * product(batch) * rows * columns * left.data.shape[-1] * left.taps

    first_panel, panels = _panels_of_this_launch(k, right, ceil_div(columns, width))
    chunks, blocks, block_tiles, tallest, span = choose_blocking(left, right, depth, panels)
    kept = 1 if chunks.single else tallest  # tiles whose addresses and sums last from chunk to chunk
    table = k.scratch(I64, kept * left.taps * table_width)
    sums = k.scratch(dtype, span * kept * height * width)
    cost = span * block_tiles * height * vectors * (depth * left.taps // 2 + epilogue.work.cost + 4)

    with k.share([*batch, blocks, ceil_div(panels, span)], cost) as (*group, block, strip):
        top, taken = k.block(block, block_tiles * height, rows)
        number = k.ravel(group, batch)
        row_shift, column_shift = (0, number * k.size(columns)) if grouped else (number * k.size(rows), 0)
        tiles = (k.index(taken) + (height - 1)) // height
        leftmost, spanned = k.block(strip, span, panels)
        weights = (
            PanelReader(k, right, tile, group, chunks.longest, tiles)
            if right.packed
            else Packer(k, right.matrix, tile, group, chunks.longest, tiles)
        )
        with k.loop(0, k.size(chunks.count)) as chunk, k.loop(0, spanned) as panel:
            first_column, count = k.block(first_panel + leftmost + panel, width, columns)
            tap, taps, start, length = chunks.bounds(k, chunk)
            first_step, is_last = tap * k.size(depth) + start, chunk.equals(k.size(chunks.count - 1))
            if isinstance(weights, PanelReader):
                weights.prepare(leftmost + panel, first_step, taps * length)
            else:
                # Along the unit's panels, then down to its next chunk, and then on to the next unit.
                goes_right = panel + 1 < spanned
                below = select(is_last, 0, k.index(first_step + taps * length))
                onward = select(goes_right | is_last, leftmost + panel + 1, k.index(leftmost))
                following = select(goes_right, k.index(first_step), below), onward * width
                weights.prepare((first_step, first_column), taps * length, count, following)
            with k.loop(0, tiles) as index:
                first_row, filled = top + index * height, least(taken - index * height, height)
                slot = 0 if chunks.single else index
                addresses = table + slot * left.taps * table_width
                results = sums + (panel * kept + slot) * height * width
                with k.when((chunk + panel).equals(0)):
                    left.address(k, right.tile, group, first_row, addresses)
                with k.when(is_last), k.loop(0, filled) as row:
                    epilogue.prefetch(k, row_shift + first_row + row, column_shift + first_column, width)
                shared = (filled, (addresses + tap * table_width).address, taps, start, length, k.size(step))
                weights.multiply(index, Operands(*shared, 0, results.address, chunk, 0, 0))
                with k.when(is_last), k.loop(0, filled) as row:
                    place = row_shift + first_row + row, column_shift + first_column
                    epilogue.write(k, *place, count, results + row * width, columns % lanes == 0)


def _panels_of_this_launch(k: CpuKernel, right: Panels, count: Dim) -> tuple[Index, Dim]:
    packed = right.packed
    if packed is None or product(right.matrix.shape[:-2]) != 1 or not isinstance(count, int):
        return 0, count
    return k.in_pieces(packed, count) if is_worth_dividing(packed) else (0, count)
