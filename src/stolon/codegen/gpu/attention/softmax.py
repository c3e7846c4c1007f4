"""The parts of a softmax that the attention kernels share."""

import math
from collections.abc import Sequence

from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Index, Reg, operation, select
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Literal
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.matmul.matrices import Strided
from stolon.codegen.gpu.point import ThreadPoint
from stolon.codegen.schedule.contractions import Attention
from stolon.codegen.schedule.schedule import Schedule

DEEPEST_STEP = 32


def depth_step(work: Attention) -> int:
    """How much of the depth goes through local memory at a time."""
    if not isinstance(work.depth, int) or work.depth == 0:
        return DEEPEST_STEP
    return -(-work.depth // -(-work.depth // DEEPEST_STEP))


def score_operand(schedule: Schedule, operand: Lazy) -> Lazy:
    return operand if isinstance(operand.term, Literal) else schedule.store(operand)


def score_at(k: GpuKernel, work: Attention, head: Sequence[Index], query: Index, key: Reg, raw: Reg) -> Reg:
    """Minus infinity beyond the last query or key."""
    exists = k.within(key, work.key_count) & k.within(query, work.rows[-1])
    point = ThreadPoint(k, [*head, query, key], exists, given={work.raw_scores: raw})
    return select(exists, point.value(work.scores), -math.inf)


def normalised(k: GpuKernel, work: Attention, weighted: Reg, total: Reg) -> Reg:
    return select(work.is_defined(k, total), weighted / total, 0.0)


def highest_of(k: GpuKernel, first: Reg, scores: Pointer, count: Index, stride: Index = 1) -> Reg:
    """It passes over a NaN, which spoils the sum of the weights anyway."""
    highest = k.variable(first)
    with k.loop(0, count) as i:
        highest.set(operation("fmax", highest.get(), scores[i * stride]))
    return highest.get()


def weight(score: Reg, highest: Reg) -> Reg:
    """Every score so far may be masked, and then has no weight."""
    return operation("exp", score - select(highest > -math.inf, highest, 0.0))


def stage(
    k: GpuKernel,
    tensor: Lazy,
    head: Sequence[Index],
    corner: tuple[Index, Index],
    extents: tuple[int, int],
    to: Pointer,
    pitch: int,
) -> None:
    """Copy a block of [*batch, lines, depth] to local memory as [depth][line], with zeros past its edges."""
    matrix, (lines, depth) = Strided(tensor), extents
    with k.loop(0, lines * depth, k.grain, unroll=4) as first:
        place = first + k.thread
        if matrix.lies_along_depth:
            line, level = place // depth, place % depth
        else:
            line, level = place % lines, place // lines
        with k.when(lines * depth % k.grain == 0 or place < lines * depth):
            to[level * pitch + line] = matrix.line(k, head, line + corner[0])(level + corner[1])
