"""Dot and convolution, which are one kernel: a convolution's rows are its output pixels, read in place.

A unit is a block of rows by a few panels of columns. It runs register tiles down the block, a chunk of
the depth at a time, and prefetches the next chunk of weights meanwhile. The depth is never split
between threads, so every sum has one order.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from stolon.codegen.builder.values import Index, least, select
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.lookahead import Lookahead
from stolon.codegen.cpu.matmul.blocking import choose_blocking
from stolon.codegen.cpu.matmul.folding import add_up
from stolon.codegen.cpu.matmul.packing import Packer
from stolon.codegen.cpu.matmul.panels import PanelReader, Panels
from stolon.codegen.cpu.matmul.rows import Rows
from stolon.codegen.cpu.matmul.tile import ADDRESSES, Operands, Tile, list_rows
from stolon.codegen.expressions.lazy import likely, typical
from stolon.codegen.formats.format import is_worth_dividing
from stolon.core.dims import Dim, ceil_div, maximum, product
from stolon.core.dtypes import I64

COPY_REPAID = 128  # columns


def matmul(
    k: CpuKernel,
    epilogue: RowEpilogue,
    left: Rows,
    right: Panels,
    grouped: bool,
    lookahead: Lookahead | None = None,
) -> None:
    """The results of a batch lie one below another, or side by side if they are `grouped`."""
    batch, rows, columns = left.batch, product(left.extents), right.matrix.shape[-1] // right.fold
    depth = left.data.shape[-1] // (right.format.factors * right.fold)
    short = depth if isinstance(depth, int) and 0 < depth <= 8 else None
    chunks, blocks, tallest, span = choose_blocking(left, right, depth)
    # Many panels would each read a transposed left side down a long stride, so they share a compact copy.
    is_copied = left.is_crosswise and not (right.packed or chunks.single) and likely(columns) >= COPY_REPAID
    step = tallest + k.lanes if is_copied else left.data.access.strides[-1] * right.fold
    known_step = step if isinstance(step, int) else None
    tile = Tile(
        right.format.unpacked,
        right.tile,
        known_step,
        short,
        crosswise=left.is_crosswise and not is_copied,
        fold=right.fold,
        skips=left.skips_padding,
    )
    dtype, (height, vectors, lanes) = right.format.dtype, right.tile
    width, whole = right.tile.width, columns % lanes == 0
    k.flops = 2 * product(batch) * rows * columns * left.data.shape[-1] * left.taps

    first_panel, panels = _panels_of_this_launch(k, right, span)
    kept, pitch = height if chunks.single else tallest, tallest + ADDRESSES
    table, sums = k.scratch(I64, left.taps * pitch), k.scratch(dtype, span * kept * width)
    tall = maximum(rows // maximum(blocks, 1), height)  # fewer rows wait as long for their weights
    cost = tall * span * vectors * (depth * left.taps // 2 + epilogue.work.cost + 4)

    @contextmanager
    def units() -> Iterator[tuple[list[Index], Index, Index, Index]]:
        if epilogue.band:
            first, count = epilogue.band
            with k.loop(0, count, tallest) as below, k.loop(0, k.size(panels)) as strip:
                yield [0] * len(batch), first + below, least(count - below, tallest), strip
        elif grouped:  # the groups' channels share their cache lines
            with k.share([blocks, *batch, ceil_div(panels, span)], cost) as (block, *group, strip):
                yield group, *k.even_block(block, blocks, rows, height), strip
        else:
            with k.share([*batch, blocks, ceil_div(panels, span)], cost) as (*group, block, strip):
                yield group, *k.even_block(block, blocks, rows, height), strip

    with units() as (group, top, taken, strip):
        number = k.ravel(group, batch)
        row_shift, column_shift = (0, number * k.size(columns)) if grouped else (number * k.size(rows), 0)
        tiles = (k.index(taken) + (height - 1)) // height
        leftmost, spanned = k.block(strip, span, panels)
        padding: Index = 0
        if is_copied:
            copy = k.scratch(dtype, chunks.longest * step)
            list_rows(k, table, copy, 1, taken)
        else:
            padding = left.address(k, group, top, taken, table, pitch)
        next_block = lookahead.share(k, top + taken, taken) if lookahead else None
        weights = (PanelReader if right.packed else Packer)(k, right, tile, group, chunks.longest, tiles)
        with k.loop(0, k.size(chunks.count)) as chunk, k.loop(0, spanned) as panel:
            first_column, count = k.block(first_panel + leftmost + panel, width, columns)
            tap, taps, start, length = chunks.bounds(k, chunk)
            first_step, is_last = tap * k.size(depth) + start, chunk.equals(k.size(chunks.count - 1))
            if is_copied:
                with k.when(panel.equals(0)):
                    left.copy_crosswise(k, [*group, top, start], taken, length, copy, typical(step))
                start = 0
            if isinstance(weights, PanelReader):
                weights.prepare(leftmost + panel, first_step, taps * length)
            else:
                # Along the unit's panels, then down to its next chunk, and then on to the next unit.
                goes_right = panel + 1 < spanned
                below = select(is_last, 0, k.index(first_step + taps * length))
                onward = select(goes_right | is_last, leftmost + panel + 1, k.index(leftmost))
                following = select(goes_right, k.index(first_step), below), onward * width
                weights.prepare((first_step, first_column), taps * length, count, following)
            # Results are finished a tile at a time, so that their stores drain while the next is computed.
            stride = select(is_last, height, tallest) if right.packed else height
            with k.loop(0, taken, stride) as below:
                filled = least(taken - below, stride)
                place = row_shift + top + below, column_shift + first_column
                results = sums + (panel * kept + (0 if chunks.single else below)) * width
                with k.when(is_last):
                    epilogue.prefetch(k, *place, filled, width // right.fold)
                addresses = (table + tap * pitch + below).address
                operands = Operands(filled, addresses, length, 0, results.address, chunk, start, k.size(step))
                operands = operands._replace(taps=taps, table_pitch=pitch, padding=padding)
                if next_block and isinstance(weights, PanelReader):
                    turn = (leftmost + panel) * k.size(chunks.count) + chunk
                    upcoming = next_block.part(turn, k.size(panels * chunks.count))
                    weights.multiply(below // height, operands, upcoming)
                else:
                    weights.multiply(below // height, operands)
                with k.when(is_last), k.loop(0, filled) as row:
                    if right.fold > 1:
                        add_up(k, results + row * width, width, right.fold)
                    epilogue.write(k, place[0] + row, place[1], count, results + row * width, whole)


def _panels_of_this_launch(k: CpuKernel, right: Panels, span: Dim) -> tuple[Index, Dim]:
    packed, count = right.packed, right.count
    if packed is None or product(right.matrix.shape[:-2]) != 1 or not is_worth_dividing(packed):
        return 0, count
    first, spans = k.in_pieces(packed, typical(count // span))
    return first * typical(span), spans * span
