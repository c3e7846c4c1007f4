"""The shapes and terms that matmuls take on every back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stolon.codegen.builder.kernel import Kernel
from stolon.codegen.builder.values import Reg
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Apply, Buffer, Term
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dims import Dim, Shape, product
from stolon.core.dtypes import F32, DType
from stolon.ir.primitive import joint_shape
from stolon.ir.primitives.contractions import Steps, heads_inside
from stolon.ir.window import Window


def transposed(x: Lazy) -> Lazy:
    """Each of a batch of matrices."""
    rank = len(x.shape)
    return x.transpose([*range(rank - 2), rank - 1, rank - 2])


def as_rows(schedule: Schedule, x: Lazy) -> Lazy:
    """A stored matrix, contiguous along the last axis of `x`."""
    return schedule.store(schedule.reshape(x, (product(x.shape[:-1]), x.shape[-1])), inner=-1)


def dot_shape(a: Lazy, b: Lazy) -> Shape:
    return (*joint_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])


def with_fewest_batches(schedule: Schedule, a: Lazy, b: Lazy) -> tuple[Lazy, Lazy]:
    """A dot's stored operands. The inner batch axes along which `b` repeats are just more rows.

    `b` loses those axes. So does `a`, if its strides allow.
    """
    batch = joint_shape([a.shape[:-2], b.shape[:-2]])
    a = a.broadcast((*batch, *a.shape[-2:]))
    rank = max((axis + 1 for axis in range(len(batch)) if b.shape[axis] != 1), default=0)
    a = a.reshape((*batch[:rank], product(a.shape[rank:-1]), a.shape[-1])) or a
    return a, schedule.reshape(b, (*b.shape[:rank], *b.shape[-2:]))


def weights_by_tap(schedule: Schedule, weights: Lazy, groups: int) -> Lazy:
    """A convolution's, as [groups, taps, channels of a group, filters of a group]."""
    filters, depth, *sizes = weights.shape
    shape = (groups, filters // groups, depth, product(sizes))
    return schedule.reshape(weights, shape).transpose([0, 3, 2, 1])


def is_depthwise(weights: Lazy, groups: int) -> bool:
    return groups > 1 and weights.shape[:2] == (groups, 1)


def is_one_pixel(window: Window) -> bool:
    """Whether it visits each pixel once and alone, so that a convolution is a plain matmul."""
    return {*window.sizes, *window.strides} == {1} and set(window.pads) == {(0, 0)}


def windowed_shape(x: Lazy, channels: Dim, window: Window) -> Shape:
    """As [batch, *positions, channels]."""
    return (x.shape[0], *window.positions(x.shape[2:]), channels)


def stored_by_pixel(schedule: Schedule, x: Lazy) -> Lazy:
    """As [batch, *spatial, channels], contiguous along the channels."""
    return schedule.store(x, inner=1).transpose([0, *range(2, len(x.shape)), 1])


def channels_first(x: Lazy) -> Lazy:
    """A view of [batch, *spatial, channels] with the axes in the IR's order."""
    last = len(x.shape) - 1
    return x.transpose([0, last, *range(1, last)])


def stepped(scores: Term, steps: Steps, others: Sequence[Lazy]) -> Term:
    """Attention's scores, scaled and masked."""
    unused = [x.term for x in others]
    for op, position, count in steps:
        operands, unused = unused[:count], unused[count:]
        scores = Apply(F32, op, (*operands[:position], scores, *operands[position:]))
    return scores


def gradient_places(*operands: Lazy) -> tuple[Lazy, list[Lazy]]:
    """The result of `attention_gradient`, and the part of it for each operand."""
    whole = Buffer(F32, sum(product(x.shape) for x in operands))
    places: list[Lazy] = []
    for x in operands:
        access = Lazy.dense(whole, x.shape, heads_inside(len(x.shape))).access
        places.append(Lazy(x.shape, replace(access, offset=sum(product(p.shape) for p in places))))
    return Lazy.dense(whole, (whole.count,)), places


@dataclass(frozen=True)
class Attention:
    """What an attention kernel works on."""

    queries: Lazy  # [*batch, queries, depth]
    keys: Lazy  # [*batch, keys, depth]
    values: Lazy  # [*batch, keys, columns]
    raw_scores: Buffer  # never stored
    scores: Term  # over [*batch, queries, keys]: the raw ones, scaled and masked
    nan_to_zero: bool

    @staticmethod
    def of(operands: Sequence[Lazy], steps: Steps, others: Sequence[Lazy], nan_to_zero: bool) -> "Attention":
        """From stored queries, keys and values, and the operands of the scores' steps."""
        batch = joint_shape([x.shape[:-2] for x in operands])
        queries, keys, values = (x.broadcast((*batch, *x.shape[-2:])) for x in operands)
        grid = (*batch, queries.shape[-2], keys.shape[-2])
        raw = Buffer(F32, product(grid))
        return Attention(
            queries, keys, values, raw, stepped(Lazy.dense(raw, grid).term, steps, others), nan_to_zero
        )

    @property
    def rows(self) -> Shape:
        return self.queries.shape[:-1]

    @property
    def key_count(self) -> Dim:
        return self.keys.shape[-2]

    @property
    def depth(self) -> Dim:
        return self.keys.shape[-1]

    @property
    def columns(self) -> Dim:
        return self.values.shape[-1]

    def flops(self, queries: Dim) -> Dim:
        return 2 * product(self.rows[:-1]) * queries * self.key_count * (self.depth + self.columns)

    def is_defined(self, k: Kernel, total: Reg) -> Reg:
        """False where the result is 0 rather than a quotient by `total`, the sum of the weights."""
        return total > 0.0 if self.nan_to_zero else k.index(k.size(self.key_count)) > 0

    def deferred(self, schedule: Schedule, write: Callable[..., None]) -> Lazy:
        return schedule.defer("attention", write, F32, (*self.rows, self.columns))


class Stencil(NamedTuple):
    """A window that treats each channel alone: a pool, or with `weights` a depthwise convolution."""

    data: Lazy  # [batch, *spatial, channels], contiguous along the channels
    window: Window
    combine: str
    weights: Lazy | None = None  # [taps, channels]

    @staticmethod
    def depthwise(schedule: Schedule, x: Lazy, window: Window, by_tap: Lazy) -> "Stencil":
        weights = schedule.dense(transposed(schedule.reshape(by_tap, by_tap.shape[:2])))
        return Stencil(stored_by_pixel(schedule, x), window, "add", weights)

    @property
    def pixels(self) -> Shape:
        return self.data.shape[0], *self.window.positions(self.data.shape[1:-1])

    @property
    def flops(self) -> Dim:
        return (2 if self.weights else 1) * product((*self.pixels, self.data.shape[-1], *self.window.sizes))

    def deferred(self, schedule: Schedule, write: Callable[..., None], dtype: DType) -> Lazy:
        family, shape = "depthwise" if self.weights else "pool", (*self.pixels, self.data.shape[-1])
        return channels_first(schedule.defer(family, write, dtype, shape))
