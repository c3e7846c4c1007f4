"""Evaluation while the graph is built: of constants, and of arithmetic on symbolic sizes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from stolon.core import dims
from stolon.core.dims import Dim, Expr
from stolon.core.dtypes import BOOL, I32, I64, Array
from stolon.ir.assumptions import Assumptions
from stolon.ir.graph import Value
from stolon.ir.primitive import Kind, Mismatch, Primitive, Type

# A result of more elements than this, and than its operands have, is computed at run time instead.
LARGEST_GROWTH = 1 << 16
MOST_SIZES = 256


def fold(
    primitive: Primitive, inputs: Sequence[Value], attrs: dict[str, Any], result: Type, assume: Assumptions
) -> Array | None:
    """The result, if it is known now. Symbolic integers come back as an array of objects."""
    if not is_static(result.shape) or primitive.random:
        return None
    count = math.prod(result.shape)  # type: ignore[arg-type]
    if count == 0:
        return np.zeros(result.shape, result.dtype)  # type: ignore[arg-type]
    if not all(value.op in ("constant", "sizes") for value in inputs) or not is_static(tuple(attrs.values())):
        return None
    if any(value.op == "sizes" for value in inputs):
        return _fold_sizes(primitive, inputs, attrs, result, assume) if count <= MOST_SIZES else None
    arrays = [value.node.attrs["value"] for value in inputs]
    if count > max(LARGEST_GROWTH, sum(array.size for array in arrays)):
        return None
    return evaluate_now(primitive, arrays, attrs)[0]


def evaluate_now(primitive: Primitive, arrays: Sequence[Array], attrs: dict[str, Any]) -> list[Array]:
    try:
        return primitive.run(arrays, attrs)
    except IndexError as error:
        raise Mismatch(str(error)) from error


def is_static(attribute: Any) -> bool:
    return all(map(is_static, attribute)) if isinstance(attribute, tuple) else not isinstance(attribute, Expr)


def as_dims(value: Value) -> Array:
    """A constant or a `sizes` value as an array of `Dim` objects."""
    if value.array is not None:
        return value.array.astype(object)
    return np.array(value.node.attrs["dims"], object).reshape(value.node.attrs["shape"])


def _fold_sizes(
    primitive: Primitive, inputs: Sequence[Value], attrs: dict[str, Any], result: Type, assume: Assumptions
) -> Array | None:
    name = primitive.name
    if result.dtype not in (I64, I32, BOOL):
        return None
    operands = [as_dims(value) for value in inputs]
    if primitive.kind is Kind.VIEW or name == "concat":
        return evaluate_now(primitive, operands, attrs)[0]
    if name == "gather" and all(index.array is not None for index in inputs[1:]):
        return evaluate_now(primitive, [operands[0], *(index.astype(I64) for index in operands[1:])], attrs)[
            0
        ]
    rules = _arithmetic(assume)
    if name == "reduce" and len(attrs["axes"]) == len(result.shape):
        return np.full(result.shape, reduce(rules[attrs["combine"]], operands[0].flat), object)  # type: ignore[arg-type]
    if name == "cast":
        name = "nonzero" if result.dtype == BOOL else "same"
    if name not in rules:
        return None
    return np.asarray(np.frompyfunc(rules[name], len(operands), 1)(*operands), object)


def _arithmetic(assume: Assumptions) -> dict[str, Callable[..., Dim]]:
    def magnitude(a: Dim) -> Dim:
        return a if assume.at_most(0, a) else -a

    def truncating_div(a: Dim, b: Dim) -> Dim:
        quotient = 0 if b == 0 else magnitude(a) // magnitude(b)
        return quotient if assume.at_most(0, a) == assume.at_most(0, b) else -quotient

    return {
        "same": lambda a: a,
        "neg": operator.neg,
        "abs": magnitude,
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "div": truncating_div,
        "rem": lambda a, b: 0 if b == 0 else a - truncating_div(a, b) * b,
        "max": dims.maximum,
        "min": dims.minimum,
        "nonzero": lambda a: not assume.equal(a, 0),
        "eq": lambda a, b: assume.equal(a, b, likely=isinstance(a, Expr) and isinstance(b, Expr)),
        "le": assume.at_most,
        "lt": lambda a, b: assume.at_most(a + 1, b),
        "where": lambda condition, a, b: a if condition else b,
    }
