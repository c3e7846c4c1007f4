"""How a matmul's weights are stored, and how they reach the register tile. Each format is one file."""

from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.formats.arm_integers import DotWords, MatrixWords
from stolon.codegen.formats.bfloat16 import Bfloat16Pairs
from stolon.codegen.formats.format import AnyTarget, WeightFormat
from stolon.codegen.formats.halves import Halves
from stolon.codegen.formats.integers import IntegerWords
from stolon.codegen.schedule.schedule import PackedTable
from stolon.core.dtypes import F32, DType

# The first that suits is taken.
FORMATS: list[type[WeightFormat]] = [
    MatrixWords,
    DotWords,
    IntegerWords,
    Bfloat16Pairs,
    Halves,
    WeightFormat,
]


def choose_format(left: DType, weights: Lazy, target: AnyTarget) -> WeightFormat:
    return next(filter(None, (kind.suiting(left, weights, target) for kind in FORMATS)))


def packed_tables(format: WeightFormat, matrix: Lazy, panels: Buffer, width: int) -> list[PackedTable]:
    """A constant's columns, if a lookup could read them: other formats have their own ways to load."""
    *batch, depth, columns = map(typical, matrix.shape)
    if type(format) not in (Halves, WeightFormat) or matrix.dtype != F32 or set(batch) - {1}:
        return []
    shape = columns, 1, depth
    return [PackedTable(lambda: matrix.array().T.reshape(shape), shape, panels, width, format.stored, depth)]
