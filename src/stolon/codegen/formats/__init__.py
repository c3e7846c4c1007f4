"""How a matmul's weights are stored, and how they reach the register tile. Each format is one file."""

from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.formats.format import AnyTarget, WeightFormat
from stolon.codegen.formats.halves import Halves
from stolon.codegen.formats.integers import IntegerWords
from stolon.core.dtypes import DType

# The first that suits is taken.
FORMATS: list[type[WeightFormat]] = [
    IntegerWords,
    Halves,
    WeightFormat,
]


def choose_format(left: DType, weights: Lazy, target: AnyTarget) -> WeightFormat:
    return next(filter(None, (kind.suiting(left, weights, target) for kind in FORMATS)))
