"""How a matmul is cut into units of work. A sum's order follows the chunks, which ignore the rows."""

from typing import NamedTuple

from stolon.codegen.cpu.matmul.chunks import Chunks
from stolon.core.dims import Dim, ceil_div, maximum, minimum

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


class Blocking(NamedTuple):
    """A unit is one of `blocks` blocks of `tiles` tiles, by `span` panels. No block is empty."""

    chunks: Chunks
    blocks: Dim
    tiles: Dim
    tallest: int  # bounds `tiles`
    span: Dim = 1


def over_constants(rows: Dim, height: int, taps: int, depth: Dim, step_bytes: int) -> Blocking:
    blocks = maximum(ceil_div(rows, height * BLOCK_TILES), minimum(rows // STREAMING_ROWS, 2))
    tiles = _share(rows, height, blocks, BLOCK_TILES)
    return Blocking(Chunks(taps, depth, CHUNK_BYTES // step_bytes), blocks, tiles, BLOCK_TILES)


def while_packing(
    batch: Dim,
    rows: Dim,
    height: int,
    panels: Dim,
    taps: int,
    depth: Dim,
    step_bytes: int,
    *,
    crosswise: bool,
) -> Blocking:
    """A unit's panels share each chunk of its rows. Units shrink only to leave no thread without work."""
    chunks = Chunks(taps, depth, (CROSSWISE_BYTES if crosswise else PACKING_BYTES) // step_bytes)
    wanted = minimum(rows // (2 * height), ceil_div(FEWEST_UNITS, maximum(batch * panels, 1)))
    tiles = _share(rows, height, maximum(ceil_div(rows, height * PACKING_TILES), wanted), PACKING_TILES)
    blocks = ceil_div(rows, height * maximum(tiles, 1))  # rounding up may have left nothing for the last
    if chunks.single:  # the next unit finds the rows in the cache
        return Blocking(chunks, blocks, tiles, PACKING_TILES)
    strips = maximum(ceil_div(panels, WIDEST_SPAN), ceil_div(FEWEST_UNITS, maximum(batch * blocks, 1)))
    return Blocking(chunks, blocks, tiles, PACKING_TILES, maximum(ceil_div(panels, maximum(strips, 1)), 1))


def _share(rows: Dim, height: int, blocks: Dim, tallest: int) -> Dim:
    return minimum(ceil_div(ceil_div(rows, height), maximum(blocks, 1)), tallest)
