"""Gradients of matmuls, attention and determinants."""

from collections.abc import Sequence

from stolon.core.dims import Shape, product
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.ir.primitive import Type, joint_shape
from stolon.passes.autodiff import elementwise
from stolon.passes.autodiff.attention import fused_gradients
from stolon.passes.autodiff.rule import Gradient, Rule, by_operand, factor, nan_as_zero, summed_to
from stolon.passes.autodiff.sums import total
from stolon.passes.simplify import permuted, reshaped


def transposed(x: Value) -> Value:
    return permuted(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _by_left(g: Value, a: Value, b: Value) -> Value:
    return _over_rows(transposed(g), transposed(b), like=a)


def _by_right(g: Value, a: Value, b: Value) -> Value:
    return _over_rows(a, g, like=b)


def _over_rows(left: Value, right: Value, like: Value) -> Value:
    """`left.T @ right`, as one matmul over the rows and over every batch axis that `like` repeats along."""
    batch = joint_shape([left.shape[:-2], right.shape[:-2]])
    summed = [axis for axis, size in enumerate(batch) if like.shape[axis] != size]
    left, right = (_into_rows(x, summed, batch) for x in (left, right))
    if _lies_transposed(like):  # then its own transpose, which undoes this one, moves nothing
        return transposed(ops.matmul(transposed(right), left))
    return ops.matmul(transposed(left), right)


def _into_rows(x: Value, axes: Sequence[int], batch: Shape) -> Value:
    if not axes:
        return x
    kept = [axis for axis in range(len(batch)) if axis not in axes]
    outer = [1 if axis in axes else x.shape[axis] for axis in range(len(batch))]
    rows = product(batch[axis] for axis in axes) * x.shape[-2]
    return reshaped(permuted(x, [*kept, *axes, x.rank - 2, x.rank - 1]), (*outer, rows, x.shape[-1]))


def _lies_transposed(x: Value) -> bool:
    while x.op == "cast" or (x.op == "reshape" and x.node.inputs[0].shape[-2:] == x.shape[-2:]):
        (x,) = x.node.inputs
    return x.op == "transpose" and x.node.attrs["order"][-2] == x.rank - 1


def _attention(node: Node, g: Value, wanted: Sequence[bool]) -> Sequence[Gradient | None]:
    """The weights are computed again, so that the forward pass stays one kernel and stores none."""
    if fused := fused_gradients(node, g, wanted):
        return fused
    queries, keys, values, *others = node.inputs
    # Appended as it is: an equal matmul that the forward pass once had would be computed back there.
    grid = (*joint_shape([queries.shape[:-2], keys.shape[:-2]]), queries.shape[-2], keys.shape[-1])
    (scores,) = g.builder.append("dot", (queries, keys), {}, [Type(g.dtype, grid)])
    steps: list[tuple[Node, int, int]] = []  # with the scores' position, and that of its first other operand
    used = 0
    for op, position, count in node.attrs["steps"]:
        operands = others[used : used + count]
        scores = g.builder.emit(op, *operands[:position], scores, *operands[position:])
        steps.append((scores.node, position, 3 + used))
        used += count
    weights = nan_as_zero(ops.softmax(scores, -1))

    found: list[Gradient | None] = [None] * len(wanted)
    if wanted[2]:
        found[2] = _by_right(g, weights, values)
    # A row's sum of weights times their gradients is also that of results times theirs, which is shorter.
    centre = nan_as_zero(ops.reduce(g * node.output, "add", [-1]))
    g = summed_to(weights * (ops.matmul(g, transposed(values)) - centre), scores.shape)
    for step, position, first in reversed(steps):
        if step.op not in elementwise.RULES:  # a floor or the like
            return found
        places = list(range(first, first + len(step.inputs) - 1))
        asked = [wanted[place] for place in places]
        asked.insert(position, True)
        gradients = list(elementwise.RULES[step.op](step, g, asked))
        onwards = gradients.pop(position)
        assert onwards is not None
        g = total([onwards], step.inputs[position].shape)
        for place, gradient in zip(places, gradients, strict=True):
            found[place] = gradient
    found[0] = _by_left(g, queries, keys) if wanted[0] else None
    found[1] = _by_right(g, queries, keys) if wanted[1] else None
    return found


def _packed(node: Node, g: Value, _: Sequence[bool]) -> Sequence[Gradient | None]:
    """Any rounding of the forward pass counts as none."""
    x, *constants = node.inputs
    attrs = node.attrs | {"may_round": False, "transposed_to": g.builder.assume.concrete(x.shape[-1])}
    return [g.builder.emit("packed_dot", g, *constants, **attrs)]


def _determinant(g: Value, _: Value, x: Value) -> Value:
    (cofactors,) = g.builder.append("cofactors", [x], {}, [x])
    return reshaped(g, (*x.shape[:-2], 1, 1)) * cofactors


RULES: dict[str, Rule] = {
    "dot": by_operand(
        lambda g, y, a, b: _by_left(g, a, factor(b)), lambda g, y, a, b: _by_right(g, factor(a), b)
    ),
    "packed_dot": _packed,
    "attention": _attention,
    "determinant": by_operand(_determinant),
}
