"""A matrix with few columns fills its vectors with several steps of the depth, side by side.

Each column then has `fold` neighbouring lanes, the tile broadcasts that many elements of a row at once, and
the lanes are added up at the end. 24 columns take three vectors for two steps, and not four.
"""

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.tile import FLOATS
from stolon.codegen.expressions.lazy import Lazy, typical

# In cycles for one row: a step that only one vector takes, which waits for loads; and adding up one vector.
NARROW_STEP, ADDING_UP = 0.9, 1.5


def best_fold(depth: int, taps: int, columns: int, target: Target) -> tuple[float, int]:
    """The cycles that a row then takes, and the fold. `depth` is the length of its contiguous runs."""
    widest, choices = max(tile.vectors for tile in FLOATS.tiles(target)), []
    for fold in (1 << power for power in range(target.lanes.bit_length())):
        vectors = -(-columns * fold // target.lanes)
        if fold == 1 or (depth % fold == 0 and vectors <= widest):
            step = max(vectors / 2 + 0.15, NARROW_STEP)
            adding_up = ADDING_UP * (vectors + fold.bit_length()) * (fold > 1)
            choices.append((taps * depth // fold * step + adding_up, fold))
    return min(choices)


def folded(matrix: Lazy, fold: int) -> Lazy:
    """A constant [..., depth, columns] as [..., depth / fold, columns * fold]."""
    *batch, depth, columns = map(typical, matrix.shape)
    steps = matrix.array().reshape(*batch, depth // fold, fold, columns).swapaxes(-1, -2)
    return Lazy.constant(steps.reshape(*batch, depth // fold, columns * fold))


def add_up(k: CpuKernel, sums: CpuPointer, width: int, fold: int) -> None:
    """In place: a row of `width` lanes becomes one of its columns."""
    parts = [(sums + lane).load(k.lanes) for lane in range(0, width, k.lanes)]
    even, odd = (range(start, 2 * k.lanes, 2) for start in (0, 1))
    for _ in range(fold.bit_length() - 1):
        pairs = zip(parts[::2], [*parts[1::2], k.floats(0)], strict=False)
        parts = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
    for number, part in enumerate(parts):
        sums[number * k.lanes] = part
