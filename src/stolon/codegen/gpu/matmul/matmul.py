"""Dot and convolution, which are one kernel: a convolution's rows are its output pixels, read in place.

A work-group makes one tile of the result. It brings both operands through local memory a step of the depth
at a time, and fetches the next step into registers while it multiplies this one. A small tile's depth is
dealt out among its threads, whose sums are then added in a fixed order.
"""

from collections.abc import Sequence

from stolon.codegen.builder.pointer import Pointer, register_dtype
from stolon.codegen.builder.values import Index, Reg, select
from stolon.codegen.expressions.lazy import typical
from stolon.codegen.formats.format import is_worth_dividing
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.matmul.matrices import PANEL, Strided, TileSource
from stolon.codegen.gpu.matmul.tiling import HELD, RegisterTile, Tiling
from stolon.codegen.gpu.point import ThreadEpilogue
from stolon.core.dims import Dim, Shape, ceil_div, product


def matmul(
    k: GpuKernel, epilogue: ThreadEpilogue, batch: Shape, left: TileSource, right: TileSource, grouped: bool
) -> None:
    """The results of a batch lie one below another, or side by side if they are `grouped`."""
    rows, columns, dtype = left.lines, right.lines, register_dtype(epilogue.result.dtype)
    k.flops = 2 * product(batch) * rows * columns * left.depth
    tiling = Tiling.choose(k, product(batch), rows, columns)
    first_column, strips = _columns_of_this_launch(k, batch, right, tiling)
    strip, *matrix, block = k.groups([strips, *batch, ceil_div(rows, tiling.height)], tiling.threads)
    tile = _Tile(k, tiling, matrix)
    top, leftmost = block * tile.height, strip * tile.side + first_column

    stage = HELD * tiling.threads + HELD * tiling.widest  # with the padding of the deepest step
    shared = k.local(dtype, max(2 * stage, HELD * HELD * tiling.threads))
    sums = tile.multiply(
        _Stage(tile, left, top, shared), _Stage(tile, right, strip * tile.side, shared + stage), left.depth
    )
    for i, j, cell in sums:
        row = tile.share * tile.height + tile.row * HELD + i
        shared[row * tile.side + tile.column * HELD + j] = cell.get()
    k.barrier()

    number = k.ravel(matrix, batch)
    row_shift, column_shift = (0, number * k.size(columns)) if grouped else (number * k.size(rows), 0)
    area = tile.height * tile.side
    with k.loop(k.thread, area, tiling.threads) as place:
        row, column = (place >> tile.side_bits) + top, (place & tile.side - 1) + leftmost
        with k.when(k.within(row, rows) & k.within(column, columns)):
            total = k.variable(shared[place])
            with k.loop(1, tile.shares) as share:
                total.set(total.get() + shared[share * area + place])
            epilogue.write(k, row + row_shift, column + column_shift, total.get())


class _Tile:
    """A tiling's sizes, which are all powers of two, and this thread's place in it."""

    def __init__(self, k: GpuKernel, tiling: Tiling, matrix: Sequence[Index]) -> None:
        self.k, self.threads, self.matrix = k, tiling.threads, matrix
        self.side_bits = k.index(k.size(tiling.doublings) + _log2(tiling.narrowest))
        self.side, self.height = k.index(1) << self.side_bits, k.index(k.size(tiling.height))
        self.step_bits = _log2(HELD * tiling.threads) - self.side_bits
        self.step = k.index(1) << self.step_bits

        across_bits = self.side_bits - _log2(HELD)
        down_bits = select(self.height.equals(HELD), 0, across_bits)
        across, down = (k.index(1) << bits for bits in (across_bits, down_bits))
        self.column, self.row = k.thread & across - 1, k.thread >> across_bits & down - 1  # in runs of HELD
        self.share = k.thread >> across_bits + down_bits
        self.shares = k.index(tiling.threads) >> across_bits + down_bits
        self.turns = down  # which is the step over the shares
        self.runs = across + 1  # at one depth of a stage; the spare one spreads them over the banks

    def multiply(self, left: "_Stage", right: "_Stage", depth: Dim) -> RegisterTile:
        k, sums = self.k, RegisterTile(self.k, left.memory.dtype, HELD, HELD)
        # In whole runs, so that a compiler sees that they are aligned.
        level, hop = self.share * self.runs, self.shares * self.runs
        row, column = level + self.row, level + self.column
        with k.loop(-self.step, k.size(depth), self.step) as start:
            following = [*left.fetch(start + self.step), *right.fetch(start + self.step)]
            with k.when(start >= 0), k.loop(0, self.turns, unroll=4) as turn:
                sums.add_outer_product(
                    left.memory + (turn * hop + row) * HELD, right.memory + (turn * hop + column) * HELD
                )
            k.barrier()
            for place, value in following:
                place.store(value)
            k.barrier()
        return sums


class _Stage:
    """A step of one operand in local memory, as [depth][line]."""

    def __init__(self, tile: _Tile, matrix: TileSource, first: Index, memory: Pointer) -> None:
        k, self.memory = tile.k, memory
        inner, bits = (tile.step, tile.step_bits) if matrix.lies_along_depth else (tile.side, tile.side_bits)
        near, far, gap = k.thread & inner - 1, k.thread >> bits, k.index(tile.threads) >> bits
        others = [gap * i + far for i in range(HELD)]
        if matrix.lies_along_depth:
            lines = [(matrix.line(k, tile.matrix, line + first), line, near) for line in others]
        else:
            only = matrix.line(k, tile.matrix, near + first)
            lines = [(only, near, level) for level in others]
        self._elements = [
            (read, level, memory + (level * tile.runs * HELD + line)) for read, line, level in lines
        ]

    def fetch(self, start: Reg) -> list[tuple[Pointer, Reg]]:
        """This thread's elements, each with its place."""
        return [(place, read(start + level).to(place.dtype)) for read, level, place in self._elements]


def _columns_of_this_launch(
    k: GpuKernel, batch: Shape, right: TileSource, tiling: Tiling
) -> tuple[Index, Dim]:
    """The first, and how many tiles they take. The weights that a launch is given start at the first."""
    if not isinstance(right, Strided) and product(batch) == 1 and is_worth_dividing(right.packed):
        first, count = k.in_pieces(right.packed, -(-typical(right.lines) // PANEL))
        return first * PANEL, count * tiling.across * (PANEL // tiling.widest)
    return 0, ceil_div(right.lines, tiling.side)


def _log2(power: int) -> int:
    return power.bit_length() - 1
