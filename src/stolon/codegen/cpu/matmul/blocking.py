"""How a matmul is cut into units of work. A sum's order follows the chunks, which ignore the rows."""

from typing import NamedTuple

from stolon.codegen.builder.values import Index, Reg, least
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.panels import Panels
from stolon.codegen.cpu.matmul.rows import Rows
from stolon.core.dims import Dim, bounds, ceil_div, maximum, minimum, product

BLOCK_TILES = 24  # the most tiles in a block of rows
# This many rows take long enough to hide the arrival of their weights. Two such blocks are better than
# one, since each thread then goes on with the rows that it has just written.
STREAMING_ROWS = 60
CHUNK_BYTES = 128 << 10  # of a panel: this chunk and the next share the L2 cache with the block's rows

# Where the kernel packs, each block does so for itself, and blocks are taller.
PACKING_TILES, PACKING_BYTES = 48, 96 << 10
CROSSWISE_BYTES = 32 << 10  # transposed rows fall into few of the cache's sets, so fewer steps fit
WIDEST_SPAN = 6
FEWEST_UNITS = 4


class Chunks:
    """Cuts [taps][depth] into contiguous runs of about `most` steps: several taps, or part of one."""

    def __init__(self, taps: int, depth: Dim, most: int) -> None:
        self.taps, self.depth = taps, depth
        self.parts = 1 if bounds(depth)[1] <= most else maximum(ceil_div(depth, most), 1)
        self.length = ceil_div(depth, self.parts) if isinstance(depth, int) else most
        whole_taps = max(1, most // max(depth, 1)) if isinstance(depth, int) else 1
        self.group = -(-taps // -(-taps // whole_taps))
        self.count = -(-taps // self.group) * self.parts
        self.single = self.count == 1
        self.longest = self.group * self.length

    def bounds(self, k: CpuKernel, chunk: Reg) -> tuple[Index, Index, Index, Index]:
        group, part = k.unravel(chunk, [-(-self.taps // self.group), self.parts])
        taps, (start, length) = k.block(group, self.group, self.taps), k.block(part, self.length, self.depth)
        if isinstance(length, int) and not isinstance(self.depth, int):  # a depth of 0 has a chunk too
            length = least(k.size(self.depth), length)
        return *taps, start, length


class Blocking(NamedTuple):
    """A unit is one of `blocks` blocks of `tiles` tiles, by `span` panels. No block is empty."""

    chunks: Chunks
    blocks: Dim
    tiles: Dim
    tallest: int  # bounds `tiles`
    span: Dim = 1


def choose_blocking(left: Rows, right: Panels, depth: Dim, panels: Dim) -> Blocking:
    batch, rows, height = product(left.data.shape[: left.batch_rank]), product(left.extents), right.tile.rows
    room = CHUNK_BYTES if right.packed else CROSSWISE_BYTES if left.is_crosswise else PACKING_BYTES
    chunks = Chunks(left.taps, depth, room // (right.tile.width * right.format.dtype.itemsize))
    if right.packed:
        blocks = maximum(ceil_div(rows, height * BLOCK_TILES), minimum(rows // STREAMING_ROWS, 2))
        return Blocking(chunks, blocks, _share(rows, height, blocks, BLOCK_TILES), BLOCK_TILES)

    # A unit's panels share each chunk of its rows. Units shrink only to leave no thread without work.
    wanted = minimum(rows // (2 * height), ceil_div(FEWEST_UNITS, maximum(batch * panels, 1)))
    tiles = _share(rows, height, maximum(ceil_div(rows, height * PACKING_TILES), wanted), PACKING_TILES)
    blocks = ceil_div(rows, height * maximum(tiles, 1))  # rounding up may have left nothing for the last
    if chunks.single:  # the next unit finds the rows in the cache
        return Blocking(chunks, blocks, tiles, PACKING_TILES)
    strips = maximum(ceil_div(panels, WIDEST_SPAN), ceil_div(FEWEST_UNITS, maximum(batch * blocks, 1)))
    return Blocking(chunks, blocks, tiles, PACKING_TILES, maximum(ceil_div(panels, maximum(strips, 1)), 1))


def _share(rows: Dim, height: int, blocks: Dim, tallest: int) -> Dim:
    return minimum(ceil_div(ceil_div(rows, height), maximum(blocks, 1)), tallest)
