"""The shapes and terms that products take on every back end."""

from collections.abc import Sequence
from dataclasses import replace

from stolon.codegen.lazy import Lazy
from stolon.codegen.schedule import Schedule
from stolon.codegen.terms import Apply, Buffer, Term
from stolon.core.dims import Dim, Shape, product
from stolon.core.dtypes import F32
from stolon.ir.primitive import joint_shape
from stolon.ir.primitives.products import Steps, heads_inside


def with_fewest_batches(schedule: Schedule, a: Lazy, b: Lazy) -> tuple[Lazy, Lazy]:
    """A dot's stored operands. The inner batch axes along which `b` repeats are just more rows.

    `b` loses those axes. So does `a`, if its strides allow.
    """
    batch = joint_shape([a.shape[:-2], b.shape[:-2]])
    a = a.broadcast((*batch, *a.shape[-2:]))
    rank = max((axis + 1 for axis in range(len(batch)) if b.shape[axis] != 1), default=0)
    a = a.reshape((*batch[:rank], product(a.shape[rank:-1]), a.shape[-1])) or a
    return a, schedule.reshape(b, (*b.shape[:rank], *b.shape[-2:]))


def pixels(shape: Shape) -> Dim:
    return shape[0] * product(shape[2:])


def channels_last(buffer: Buffer, shape: Shape) -> Lazy:
    return Lazy.dense(buffer, shape, [0, *range(2, len(shape)), 1])


def stepped(scores: Term, steps: Steps, others: Sequence[Lazy]) -> Term:
    """Attention's scores, scaled and masked."""
    unused = [x.term for x in others]
    for op, position, count in steps:
        operands, unused = unused[:count], unused[count:]
        scores = Apply(F32, op, (*operands[:position], scores, *operands[position:]))
    return scores


def gradient_places(*operands: Lazy) -> tuple[Buffer, list[Lazy]]:
    """The result of `attention_gradient`, and the part of it for each operand."""
    whole = Buffer(F32, sum(product(x.shape) for x in operands))
    places: list[Lazy] = []
    for x in operands:
        access = Lazy.dense(whole, x.shape, heads_inside(len(x.shape))).access
        places.append(Lazy(x.shape, replace(access, offset=sum(product(p.shape) for p in places))))
    return whole, places
