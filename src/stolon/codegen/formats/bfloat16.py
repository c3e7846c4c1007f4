"""Products of factors that are rounded to bfloat16, two to each 32-bit word. The sums are float32."""

from typing import Self

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.llvm import LlvmFunction
from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.formats.format import AnyTarget, WeightFormat
from stolon.codegen.formats.integers import as_words, padded
from stolon.codegen.schedule import lower_maps
from stolon.codegen.schedule.narrowing import BF16
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dtypes import F32, I32, DType

SHORTEST_SIDE = 32  # less depth leaves little but the epilogue, and fewer columns do not repay the rounding
# These are matmuls only inside, and their terms cancel: rounding would bury a faint tone or a short distance.
EXACT_OPERATORS = (
    "DFT",
    "STFT",
    "CDist",
    "LinearClassifier",
    "LinearRegressor",
    "SVMClassifier",
    "SVMRegressor",
)


class Bfloat16Pairs(WeightFormat):
    @classmethod
    def suiting(cls, left: DType, weights: Lazy, target: AnyTarget) -> Self | None:
        is_allowed = isinstance(target, Target) and target.allows_bf16
        if not (is_allowed and weights.is_constant and weights.dtype == F32):
            return None
        return cls(F32, I32, 2) if min(map(typical, weights.shape[-2:])) >= SHORTEST_SIDE else None

    def left_operand(self, schedule: Schedule, x: Lazy, depth_axis: int) -> Lazy:
        """Contiguous along the depth, and a whole number of words long. Matmuls of the same `x` share it."""
        if (x, depth_axis) not in schedule.rounded:
            rounded = lower_maps.elementwise(schedule, "cast", [x], BF16)
            rounded = padded(schedule, rounded, depth_axis, self.factors)
            schedule.rounded[x, depth_axis] = schedule.store(rounded, inner=depth_axis)
        return schedule.rounded[x, depth_axis]

    def right_operand(self, schedule: Schedule, weights: Lazy) -> Lazy:
        return as_words(padded(schedule, weights, -2, self.factors), BF16)

    def load(self, row: Pointer, column: Index, lanes: int = 1, mask: Reg | None = None) -> Reg:
        return (row + column).load(lanes, mask).view(F32)

    def multiply_add(self, left: Reg, right: Reg, total: Reg) -> Reg:
        f, lanes = left.function, left.lanes
        assert isinstance(f, LlvmFunction)
        kind = f"<{2 * lanes} x bfloat>"  # the builder has no registers of this type
        pairs = [f"{kind} {f.emit(f'bitcast {words} to {kind}').name}" for words in (left, right)]
        name = "x86.avx512bf16.dpbf16ps.512" if f.target.is_x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
        return f.call(f"llvm.{name}", [total, *pairs], F32, lanes)
