"""Guards: what a compiled program assumed about sizes, and the bindings that they are checked against."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

from stolon.core.dims import Dim, evaluate
from stolon.core.dtypes import Array, DType, dtype_named
from stolon.core.errors import InputError

Bindings: TypeAlias = dict[str, int]
Relation: TypeAlias = Literal["==", "!=", "<=", ">"]


@dataclass(frozen=True)
class Guard:
    """If this fails, either the input is wrong (and `error` says why) or other code is needed for it."""

    left: Dim
    relation: Relation
    right: Dim
    error: str | None = None

    def holds(self, bindings: Mapping[str, int]) -> bool:
        difference = evaluate(self.left, bindings) - evaluate(self.right, bindings)
        if self.relation in ("==", "!="):
            return (difference == 0) == (self.relation == "==")
        return (difference <= 0) == (self.relation == "<=")

    def explain(self, bindings: Mapping[str, int]) -> str:
        left, right = evaluate(self.left, bindings), evaluate(self.right, bindings)
        return f"{self.error} (needs {left} {self.relation} {right})"


class GuardFailed(Exception):
    """The inputs are sound, but need code that is built with these bindings in mind."""

    def __init__(self, bindings: Bindings) -> None:
        self.bindings = bindings


def check(guards: Iterable[Guard], bindings: Bindings) -> None:
    """Order matters: a guard may be meaningful only if those before it hold."""
    for guard in guards:
        if not guard.holds(bindings):
            raise GuardFailed(bindings) if guard.error is None else InputError(guard.explain(bindings))


def first_broken(guards: Iterable[Guard], bindings: Mapping[str, int]) -> Guard | None:
    """None as well if the bindings end before the guards do."""
    with suppress(KeyError):
        for guard in guards:
            if not guard.holds(bindings):
                return guard
    return None


def observe_type(bindings: Bindings, name: str, array: Array) -> None:
    """Record an array's type under the symbols `name.dtype`, `name.rank`, `name.0`, `name.1`..."""
    bindings[f"{name}.dtype"] = dtype_code(array.dtype)
    bindings[f"{name}.rank"] = array.ndim
    for axis, size in enumerate(array.shape):
        bindings[f"{name}.{axis}"] = size


def observe_values(bindings: Bindings, name: str, array: Array) -> None:
    """Record an integer array's elements under the symbols `name[0]`, `name[1]`..."""
    for index, value in enumerate(array.ravel().tolist()):
        bindings[f"{name}[{index}]"] = int(value)


@cache
def dtype_code(dtype: DType) -> int:
    """A type as an integer, so that it can be guarded like a size."""
    return int.from_bytes(dtype.name.encode())


def dtype_of_code(code: int) -> DType:
    return dtype_named(code.to_bytes((code.bit_length() + 7) // 8).decode())
