"""Reverse-mode differentiation. The backward pass is more nodes in the same graph."""

from collections.abc import Sequence

from stolon.core.dtypes import is_float
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.passes.autodiff import elementwise, indexing, matmul, recurrence, reductions, windows
from stolon.passes.autodiff.rule import Rule, zeros_like
from stolon.passes.autodiff.sweep import pull_back

# By the name of the primitive.
RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **indexing.RULES,
    **reductions.RULES,
    **matmul.RULES,
    **windows.RULES,
    "recur": recurrence.through_time,
}


def gradients(loss: Value, wrt: Sequence[Value]) -> list[Value]:
    """Appends the backward pass to `loss.builder`, and returns the gradient of each value, of its type."""
    expect(is_float(loss.dtype) and loss.shape == (), f"the loss must be a float scalar, not {loss}")
    return backpropagate([(loss, ops.widen(loss.builder.value(1, loss.dtype)))], wrt)


def backpropagate(seeds: Sequence[tuple[Value, Value]], wrt: Sequence[Value]) -> list[Value]:
    """The same, from pairs of a value and its gradient."""
    expect(all(is_float(x.dtype) for x in wrt), "only floats have gradients")
    found = pull_back(RULES, seeds, wrt)
    return [zeros_like(x) if g is None else ops.cast(g, x.dtype) for x, g in zip(wrt, found, strict=True)]
