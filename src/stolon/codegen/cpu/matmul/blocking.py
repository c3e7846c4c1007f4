"""How a matmul is cut into units of work. A sum's order follows the chunks, which ignore the rows."""

from typing import NamedTuple

from stolon.backends.cpu.abi import THREADS
from stolon.codegen.builder.values import Index, Reg, least
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.panels import Panels
from stolon.codegen.cpu.matmul.rows import Rows
from stolon.codegen.cpu.matmul.tile import LONGEST_RUN
from stolon.core.dims import Dim, bounds, ceil_div, maximum, minimum, product

BLOCK_ROWS = 144
# This many rows take long enough to hide the arrival of their weights. Threads had better have such blocks
# to themselves, since each then goes on with the rows that it has just written.
STREAMING_ROWS = 60
CHUNK_BYTES = 32 << 10  # of a panel, which stay in the first cache while the block's rows pass

# Where the kernel packs, each block does so for itself, and blocks are taller.
PACKING_ROWS, PACKING_BYTES = 288, 96 << 10
CROSSWISE_STEPS = 128  # transposed rows fall into few of the cache's sets, so fewer steps fit
WIDEST_SPAN = 384  # columns
MOST_ROUNDS = 3

VERY_DEEP, DEEP_SPAN = 16384, 96  # steps, and the columns that then share each chunk of the rows


class Chunks:
    """Cuts [taps][depth] into contiguous runs of about `most` steps: several taps, or part of one."""

    def __init__(self, taps: int, depth: Dim, most: int) -> None:
        self.taps, self.depth = taps, depth
        self.parts = 1 if bounds(depth)[1] <= most else maximum(ceil_div(depth, most), 1)
        self.length = ceil_div(depth, self.parts) if isinstance(depth, int) else most
        whole_taps = max(1, min(most, LONGEST_RUN) // max(depth, 1)) if isinstance(depth, int) else 1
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
    """A unit is one of `blocks` blocks of at most `tallest` rows, by `span` panels."""

    chunks: Chunks
    blocks: Dim
    tallest: int
    span: Dim = 1


def choose_blocking(left: Rows, right: Panels, depth: Dim) -> Blocking:
    batch, rows, height = product(left.batch), product(left.extents), right.tile.rows
    step_bytes = right.tile.width * right.format.step_dtype.itemsize
    steps = (CHUNK_BYTES if right.packed else PACKING_BYTES) // step_bytes
    chunks = Chunks(left.taps, depth, CROSSWISE_STEPS if left.is_crosswise and not right.packed else steps)
    tallest, panels = (BLOCK_ROWS if right.packed else PACKING_ROWS) // height * height, right.count
    # Blocks shrink below their best height only to keep the threads busy. Many get a few units each, since
    # the panels seldom divide evenly among them.
    wanted = THREADS * (minimum(ceil_div(THREADS, 4), MOST_ROUNDS) if right.packed else 2)
    for_all = minimum(rows // (2 * height), wanted // maximum(batch * panels, 1))
    blocks = maximum(ceil_div(rows, tallest), for_all)
    if right.packed:
        in_equal_shares = ceil_div(rows, tallest * THREADS) * THREADS
        blocks = maximum(blocks, minimum(in_equal_shares, rows // STREAMING_ROWS))
        return Blocking(chunks, blocks, tallest, _span_of_packed(right, depth))
    if chunks.single:  # the next unit finds the rows in the cache
        return Blocking(chunks, blocks, tallest)
    # A unit's panels share each chunk of its rows.
    fewest = ceil_div(panels, WIDEST_SPAN // right.tile.width)
    strips = maximum(fewest, ceil_div(wanted, maximum(batch * blocks, 1)))
    return Blocking(chunks, blocks, tallest, maximum(ceil_div(panels, maximum(strips, 1)), 1))


def _span_of_packed(right: Panels, depth: Dim) -> int:
    """Rows as long as a vocabulary come from memory. Spans are equal, as a memory limit needs."""
    if not (isinstance(depth, int) and isinstance(count := right.count, int) and depth >= VERY_DEEP):
        return 1
    return max(n for n in range(1, max(DEEP_SPAN // right.tile.width, 1) + 1) if count % n == 0)
