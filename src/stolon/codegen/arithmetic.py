"""The arithmetic that is spelled alike on every back end, whose values all have Python's operators."""

import operator
from collections.abc import Callable
from typing import Any

from stolon.core.dtypes import F32, DType, is_half

OPERATORS: dict[str, Callable[..., Any]] = {
    "neg": operator.neg,
    "abs": abs,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": lambda a, b: a.equals(b),
    "lt": operator.lt,
    "le": operator.le,
}


def register_dtype(dtype: DType) -> DType:
    """16-bit floats are computed on as float32."""
    return F32 if is_half(dtype) else dtype


def divide(select: Callable[..., Any], a: Any, b: Any) -> Any:
    if a.is_float:
        return a / b
    unsafe = would_trap(b)
    return select(unsafe, a * b, a / select(unsafe, 1, b))  # a / -1 is a * -1, and a / 0 is 0


def would_trap(divisor: Any) -> Any:
    return divisor.equals(0) | divisor.equals(-1) if divisor.dtype.kind == "i" else divisor.equals(0)
