"""Gradients of elementwise primitives. `g` is the gradient of the result `y`.

Where either would do, a formula reads the result rather than the operand, which then need not be stored.
"""

import math
import operator
from collections.abc import Sequence

from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.passes.autodiff.rule import Rule, by_operand, factor, summed_to

# What `x` gets of the gradient of max(x, bound) or min(x, bound) where they are equal, as in PyTorch.
# In any other operator a constant bound is an activation's, such as Relu's, and `x` gets nothing.
_SHARE_AT_A_TIE = {"Max": 0.5, "Min": 0.5, "Clip": 1.0}


def _extreme(node: Node, g: Value, _: Sequence[bool]) -> list[Value]:
    y, a, b = map(ops.widen, (node.output, *node.inputs))
    share = _SHARE_AT_A_TIE.get(node.origin.op_type, 0 if b.op == "constant" else 0.5)
    beyond, reaches = (operator.gt, operator.ge) if node.op == "max" else (operator.lt, operator.le)
    loses = beyond(b, a) if share else reaches(b, y)
    first, second = ops.where(loses, 0, g), ops.where(loses, g, 0)
    if share == 0.5:
        first, second = (ops.where(ops.equal(a, b), g * 0.5, side) for side in (first, second))
    return [summed_to(first, a.shape), summed_to(second, b.shape)]


def _sqrt(node: Node, g: Value, _: Sequence[bool]) -> list[Value]:
    """The slope at 0 is infinite, but a norm that is spelled with a root has the subgradient 0 there."""
    y = ops.widen(node.output)
    slope = g * 0.5 / y
    return [slope if node.origin.op_type in ("Sqrt", "Pow") else ops.where(ops.equal(y, 0), 0, slope)]


def _expm1(g: Value, _: Value, x: Value) -> Value:
    """Elu computes this where it overflows too, and selects the other branch."""
    return ops.where(ops.equal(g, 0), 0, g * ops.exp(x))


def _power_by_base(g: Value, _: Value, base: Value, exponent: Value) -> Value:
    lowered = ops.where(ops.equal(exponent, 0), 1, exponent - 1)  # or 0 ** -1 would make NaN of a zero
    return summed_to(g * exponent * ops.apply("pow", base, lowered), base.shape)


def _power_by_exponent(g: Value, y: Value, base: Value, exponent: Value) -> Value:
    is_flat = ops.equal(base, 0) & (exponent >= 0)
    return summed_to(ops.where(is_flat, 0, g * y * ops.log(base)), exponent.shape)


RULES: dict[str, Rule] = {
    "neg": by_operand(lambda g, y, x: -g),
    "abs": by_operand(lambda g, y, x: ops.where(x > 0, g, ops.where(x < 0, -g, 0))),
    "exp": by_operand(lambda g, y, x: g * y),
    "expm1": by_operand(_expm1),
    "log": by_operand(lambda g, y, x: g / x),
    "log1p": by_operand(lambda g, y, x: g / (x + 1)),
    "sqrt": _sqrt,
    "erf": by_operand(lambda g, y, x: g * (ops.exp(-(x * x)) * (2 / math.sqrt(math.pi)))),
    "sigmoid": by_operand(lambda g, y, x: g * (y * (1 - y))),
    "sin": by_operand(lambda g, y, x: g * ops.apply("cos", x)),
    "cos": by_operand(lambda g, y, x: -g * ops.apply("sin", x)),
    "tan": by_operand(lambda g, y, x: g * (1 + y * y)),
    "asin": by_operand(lambda g, y, x: g / ops.sqrt((1 - x) * (1 + x))),
    "acos": by_operand(lambda g, y, x: -g / ops.sqrt((1 - x) * (1 + x))),
    "atan": by_operand(lambda g, y, x: g / (1 + x * x)),
    "sinh": by_operand(lambda g, y, x: g * ops.apply("cosh", x)),
    "cosh": by_operand(lambda g, y, x: g * ops.apply("sinh", x)),
    "tanh": by_operand(lambda g, y, x: g * (1 - y * y)),
    "asinh": by_operand(lambda g, y, x: g / ops.sqrt(x * x + 1)),
    "acosh": by_operand(lambda g, y, x: g / ops.sqrt((x - 1) * (x + 1))),
    "atanh": by_operand(lambda g, y, x: g / ((1 - x) * (1 + x))),
    "add": by_operand(lambda g, y, a, b: summed_to(g, a.shape), lambda g, y, a, b: summed_to(g, b.shape)),
    "sub": by_operand(lambda g, y, a, b: summed_to(g, a.shape), lambda g, y, a, b: -summed_to(g, b.shape)),
    "mul": by_operand(
        lambda g, y, a, b: summed_to(g * factor(b), a.shape),
        lambda g, y, a, b: summed_to(g * factor(a), b.shape),
    ),
    "div": by_operand(
        lambda g, y, a, b: summed_to(g / b, a.shape), lambda g, y, a, b: -summed_to(g * y, b.shape) / b
    ),
    "rem": by_operand(
        lambda g, y, a, b: summed_to(g, a.shape),
        lambda g, y, a, b: summed_to(g * ops.apply("round", (y - a) / b), b.shape),
    ),
    "pow": by_operand(_power_by_base, _power_by_exponent),
    "max": _extreme,
    "min": _extreme,
    "where": by_operand(
        None,
        lambda g, y, condition, a, b: summed_to(ops.where(condition, g, 0), a.shape),
        lambda g, y, condition, a, b: summed_to(ops.where(condition, 0, g), b.shape),
    ),
    "cast": by_operand(lambda g, y, x, dtype: ops.cast(g, x.dtype)),
    "dequantize": by_operand(
        None,
        lambda g, y, x, scale, zero: summed_to(
            g * (ops.cast(x, g.dtype) - ops.cast(zero, g.dtype)), scale.shape
        ),
    ),
}
