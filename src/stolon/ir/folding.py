"""Evaluation while the graph is built: of constants, and of arithmetic on symbolic sizes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

from stolon.core import dims
from stolon.core.dims import Dim, Expr
from stolon.core.dtypes import BOOL, I32, I64, Array, DType
from stolon.core.errors import ModelError
from stolon.core.limits import FOLDED_BYTES_PER_BYTE, MOST_AXES, MOST_ELEMENTS, MOST_FOLDED_BYTES
from stolon.ir.assumptions import Assumptions
from stolon.ir.primitive import Kind, Mismatch, Primitive, Type
from stolon.storage import pieces

# A result of more elements than this, and than its operands have, is computed at run time instead.
LARGEST_GROWTH = 1 << 16
MOST_SIZES = 256
LONG_AXIS = 1 << 24  # arithmetic that is safe with sizes like this is not worth a guard against overflow


class Foldable(Protocol):
    """What folding reads of a `Value`."""

    @property
    def op(self) -> str: ...
    @property
    def array(self) -> Array | None: ...
    def as_dims(self) -> Array: ...


class FoldingBudget:
    """The bytes that folding may still compute. Each step of a chain may be modest and the whole absurd."""

    def __init__(self) -> None:
        self._left = MOST_FOLDED_BYTES

    def earn(self, constant: Array) -> None:
        self._left += FOLDED_BYTES_PER_BYTE * constant.nbytes

    def spend(self, nbytes: int) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise ModelError(
                f"the constants that the model computes take more than {MOST_FOLDED_BYTES:,} bytes "
                f"plus {FOLDED_BYTES_PER_BYTE} times its own weights, which is the limit"
            )


def fold(
    primitive: Primitive,
    inputs: Sequence[Foldable],
    attrs: dict[str, Any],
    result: Type,
    assume: Assumptions,
    budget: FoldingBudget,
) -> Array | None:
    """The result, if it is known now. Symbolic integers come back as an array of objects."""
    shape = tuple([size for size in result.shape if isinstance(size, int)])
    if len(result.shape) > MOST_AXES:
        raise Mismatch(f"a tensor has {len(result.shape)} axes; the limit is {MOST_AXES}")
    if math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise Mismatch(
            f"a tensor has the shape {list(result.shape)}; the limit is {MOST_ELEMENTS:,} elements"
        )
    if shape != result.shape or primitive.random or primitive.deferred:
        return None
    count = math.prod(shape)
    if count == 0:
        return np.zeros(shape, result.dtype)
    if not all(value.op in ("constant", "sizes") for value in inputs) or not is_static(tuple(attrs.values())):
        return None
    if any(value.op == "sizes" for value in inputs):
        return _fold_sizes(primitive, inputs, attrs, result, assume) if count <= MOST_SIZES else None
    arrays = [array for value in inputs if (array := value.array) is not None]
    if count > max(LARGEST_GROWTH, sum(array.size for array in arrays)):
        return None
    budget.spend(count * result.dtype.itemsize)
    return evaluate_now(primitive, arrays, attrs)[0]


def evaluate_now(primitive: Primitive, arrays: Sequence[Array], attrs: dict[str, Any]) -> list[Array]:
    try:
        if primitive.kind is Kind.ELEMENTWISE:
            return [pieces.elementwise(lambda *parts: primitive.run(parts, attrs)[0], *arrays)]
        return [pieces.set_aside(result, arrays) for result in primitive.run(arrays, attrs)]
    except (IndexError, ValueError) as error:
        raise Mismatch(str(error)) from error


def is_static(attribute: Any) -> bool:
    return all(map(is_static, attribute)) if isinstance(attribute, tuple) else not isinstance(attribute, Expr)


def _fold_sizes(
    primitive: Primitive, inputs: Sequence[Foldable], attrs: dict[str, Any], result: Type, assume: Assumptions
) -> Array | None:
    name = primitive.name
    if result.dtype not in (I64, I32, BOOL):
        return None
    operands = [value.as_dims() for value in inputs]
    if primitive.kind is Kind.VIEW or name == "concat":
        return evaluate_now(primitive, operands, attrs)[0]
    if name == "gather" and all(index.array is not None for index in inputs[1:]):
        indices = [index.astype(I64) for index in operands[1:]]
        return evaluate_now(primitive, [operands[0], *indices], attrs)[0]
    rules = _arithmetic(assume)
    if name == "cast":
        name = "nonzero" if result.dtype == BOOL else "same"
    if name == "reduce" and operands[0].size and all(size == 1 for size in result.shape):
        folded = np.array(reduce(rules[attrs["combine"]], operands[0].flat), object, ndmin=len(result.shape))
    elif name in rules:
        folded = np.asarray(np.frompyfunc(rules[name], len(operands), 1)(*operands), object)
    else:
        return None
    fits = result.dtype == BOOL or all(_fits(dim, result.dtype, assume) for dim in folded.flat)
    return folded if fits else None


def _fits(dim: Dim, dtype: DType, assume: Assumptions) -> bool:
    """Symbols never wrap, as a tensor's integers do, so arithmetic that might is left to a kernel."""
    limits = np.iinfo(dtype)
    if dtype == I64 and _reach(dim) <= limits.max:
        return True
    return assume.at_most(limits.min, dim) and assume.at_most(dim, limits.max)


def _reach(dim: Dim) -> int:
    """Its magnitude if all axes are long and no terms cancel. An integer from a tensor may be any."""

    def largest(low: int, high: int) -> int:
        return LONG_AXIS if max(-low, high) <= dims.LARGEST_SIZE else max(-low, high)

    if isinstance(dim, int):
        return abs(dim)
    return sum(abs(factor) * math.prod(largest(*x.bounds) for x in atoms) for atoms, factor in dim.terms)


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
