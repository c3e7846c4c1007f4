"""Float32 weights that are exact in 16 bits. Loading one widens it."""

from typing import Self

from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.formats.format import AnyTarget, WeightFormat
from stolon.codegen.schedule.narrowing import narrowest_exact
from stolon.core.dtypes import DType


class Halves(WeightFormat):
    @classmethod
    def suiting(cls, left: DType, weights: Lazy, target: AnyTarget) -> Self | None:
        if not weights.is_constant:
            return None
        stored = narrowest_exact(weights.array(), reads_float16=target.converts_float16)
        return None if stored == weights.dtype else cls(weights.dtype, stored)
