"""Symbolic dimensions: integer polynomials over sizes that are known only at run time.

A `Dim` is an `int` or an `Expr`. Arithmetic keeps one canonical form, so `==` means "equal for
every input". Order has no operator: ask `bounds`, or assume it with a guard.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from numbers import Integral
from typing import Literal, TypeAlias

from stolon.core.memo import cached_property

# No axis is longer, which lets "slice up to INT64_MAX" be settled without a guard.
LARGEST_SIZE = 2**48
LONGEST_TEXT = 400
REMEMBERED = 512  # results of each operation. A model's layers ask the same few questions over and over


@dataclass(frozen=True)
class Symbol:
    """The length of an axis or, if `signed`, an integer read from a tensor."""

    name: str
    signed: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def bounds(self) -> tuple[int, int]:
        return (-(2**63), 2**63 - 1) if self.signed else (0, LARGEST_SIZE)


@dataclass(frozen=True)
class Call:
    """An operation that a polynomial cannot express."""

    function: Literal["floordiv", "max", "min"]
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return self._text

    # Calls nest and share their operands, so working these out afresh could take exponential time.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._digest == other._digest

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.function, self.left, self.right))

    @cached_property
    def _digest(self) -> str:
        operands = [
            [([x._digest if isinstance(x, Call) else x for x in atoms], factor) for atoms, factor in terms]
            for terms in (_terms(self.left), _terms(self.right))
        ]
        return hashlib.sha256(repr((self.function, operands)).encode()).hexdigest()

    @cached_property
    def _text(self) -> str:
        text = f"{self.function}({self.left}, {self.right})"
        return text if len(text) <= LONGEST_TEXT else f"{self.function}(#{self._digest[:16]})"

    @cached_property
    def symbols(self) -> set[str]:
        return symbols_in(self.left, self.right)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        (low, high), (other_low, other_high) = bounds(self.left), bounds(self.right)
        if self.function != "floordiv":
            pick = max if self.function == "max" else min
            return pick(low, other_low), pick(high, other_high)
        if other_low == other_high and other_low > 0:
            return low // other_low, high // other_low
        reach = max(abs(low), abs(high))
        return (0 if low >= 0 and other_low >= 0 else -reach), reach


Monomial: TypeAlias = tuple[Symbol | Call, ...]


@dataclass(frozen=True, repr=False)
class Expr:
    """A sum of monomials with integer coefficients, the highest degree first."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and other == 0:
            return self
        return _sum(self, other) if _is_dim(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int and 0 <= other <= 1:
            return self if other else 0
        return _product(self, other) if _is_dim(other) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_dim(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is not known until run time")

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            return "*".join(map(str, monomial if factor == 1 and monomial else (factor, *monomial)))

        return " + ".join(term(*pair) for pair in self.terms).replace("+ -1*", "- ").replace("+ -", "- ")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
_DIM_TYPES = int, Expr, Integral


def symbol(name: str, *, signed: bool = False) -> Expr:
    return _atom(Symbol(name, signed))


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    return (dividend + divisor - 1) // divisor


@lru_cache(REMEMBERED, typed=True)
def maximum(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return a if low >= 0 else b if high <= 0 else _atom(Call("max", *sorted((a, b), key=str)))


@lru_cache(REMEMBERED, typed=True)
def minimum(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return b if low >= 0 else a if high <= 0 else _atom(Call("min", *sorted((a, b), key=str)))


@lru_cache(REMEMBERED, typed=True)
def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Polynomial long division; None if anything remains."""
    if divisor == 0:
        return None
    lead, lead_factor = _terms(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        monomial, factor = _terms(dividend)[0]
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % lead_factor:
            return None
        step = _polynomial([(tuple(rest), factor // lead_factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    return dim if isinstance(dim, int) else _evaluate(dim, values, {})


def evaluate_all(dims: Iterable[Dim], values: Mapping[str, int]) -> list[int]:
    """Quicker than one at a time, since a program's sizes share many of their parts."""
    calls: dict[int, int] = {}
    return [dim if isinstance(dim, int) else _evaluate(dim, values, calls) for dim in dims]


def evaluate_shapes(shapes: Sequence[Shape], values: Mapping[str, int]) -> list[tuple[int, ...]]:
    """Equal neighbours are evaluated once, as a decoder's many caches are."""
    sizes: list[tuple[int, ...]] = []
    for shape, equals in groupby(shapes):
        sizes += [tuple(evaluate_all(shape, values))] * len(list(equals))
    return sizes


def _evaluate(dim: Dim, values: Mapping[str, int], calls: dict[int, int]) -> int:
    """`calls` holds the values of those that were met before, by `id`."""
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, factor in dim.terms:
        term = factor
        for atom in monomial:
            if isinstance(atom, Symbol):
                term *= values[atom.name]
                continue
            if id(atom) not in calls:
                calls[id(atom)] = _evaluate_call(atom, values, calls)
            term *= calls[id(atom)]
        total += term
    return total


def _evaluate_call(call: Call, values: Mapping[str, int], calls: dict[int, int]) -> int:
    left, right = _evaluate(call.left, values, calls), _evaluate(call.right, values, calls)
    if call.function == "floordiv":
        return left // right if right else 0  # only the sizes of empty tensors divide by zero
    return max(left, right) if call.function == "max" else min(left, right)


def substitute(dim: Dim, value_of: Callable[[Symbol], Dim], known: dict[Call, Dim]) -> Dim:
    """With each symbol replaced. `known` remembers what calls have become."""

    def replaced(atom: Symbol | Call) -> Dim:
        if isinstance(atom, Symbol):
            return value_of(atom)
        if atom not in known:
            left, right = (substitute(x, value_of, known) for x in (atom.left, atom.right))
            if atom.function == "floordiv":
                known[atom] = left // right if right != 0 else 0
            else:
                known[atom] = (maximum if atom.function == "max" else minimum)(left, right)
        return known[atom]

    return sum(factor * product(map(replaced, atoms)) for atoms, factor in _terms(dim))


def symbols_in(*dims: Dim) -> set[str]:
    names: set[str] = set()
    for dim in dims:
        for monomial, _ in _terms(dim):
            for atom in monomial:
                names |= {atom.name} if isinstance(atom, Symbol) else atom.symbols
    return names


def symbols_within(attribute: object) -> Iterator[str]:
    if isinstance(attribute, Expr):
        yield from symbols_in(attribute)
    elif isinstance(attribute, tuple):
        for part in attribute:
            yield from symbols_within(part)


@lru_cache(REMEMBERED)
def linear_form(dim: Expr) -> tuple[int, Dim, int]:
    """`(scale, core, offset)` of `scale * core + offset`. Sizes that differ in no other way share a core."""
    varying = [(monomial, factor) for monomial, factor in dim.terms if monomial]
    scale = math.gcd(*(factor for _, factor in varying)) * (1 if varying[0][1] > 0 else -1)
    core = Expr(tuple((monomial, factor // scale) for monomial, factor in varying))
    return scale, core, dict(dim.terms).get((), 0)


@lru_cache(REMEMBERED)
def bounds(dim: Dim, divisions: int = 8) -> tuple[int, int]:
    """An interval that holds every value of `dim`. It looks through at most that many `divisions`."""
    low = high = 0
    for monomial, factor in _terms(dim):
        ends = [factor]
        for atom in monomial:
            ends = [end * limit for end in (min(ends), max(ends)) for limit in atom.bounds]
        low, high = low + min(ends), high + max(ends)
    is_sum = isinstance(dim, Expr) and len(dim.terms) > 1
    if is_sum and divisions and (tighter := _bounds_through_division(dim, divisions)):
        return max(low, tighter[0]), min(high, tighter[1])
    return low, high


def _bounds_through_division(dim: Dim, divisions: int) -> tuple[int, int] | None:
    """`c * (x // c)` is `x` less a remainder. Written so, the `x`s in `x - c * (x // c)` cancel."""
    for monomial, factor in _terms(dim):
        if len(monomial) == 1 and (division := _division_by_number(monomial[0])):
            dividend, divisor = division
            others = dim - _atom(monomial[0]) * factor
            low, high = bounds(others * divisor + dividend * factor, divisions - 1)
            slack = -factor * (divisor - 1)
            return -(-(low + min(slack, 0)) // divisor), (high + max(slack, 0)) // divisor
    return None


def _division_by_number(atom: Symbol | Call) -> tuple[Dim, int] | None:
    if isinstance(atom, Call) and atom.function == "floordiv" and isinstance(atom.right, int):
        return (atom.left, atom.right) if atom.right > 0 else None
    return None


@lru_cache(REMEMBERED)
def _sum(a: Expr, b: Dim) -> Dim:
    return _polynomial(a.terms + _terms(b))


@lru_cache(REMEMBERED)
def _product(a: Expr, b: Dim) -> Dim:
    return _polynomial((x + y, p * q) for x, p in a.terms for y, q in _terms(b))


@lru_cache(REMEMBERED, typed=True)
def _floordiv(dividend: Dim, divisor: Dim) -> Dim:
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    if not isinstance(divisor, int) or divisor <= 0:
        return _atom(Call("floordiv", dividend, divisor))
    whole = _polynomial((m, f // divisor) for m, f in _terms(dividend) if not m or f % divisor == 0)
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    (monomial, factor), *others = rest.terms
    alone = len(monomial) == factor == 1 and not any(m for m, _ in others)
    if alone and (inner := _division_by_number(monomial[0])):
        # (x // a + b) // c is (x + a*b) // (a*c): strided layers stay one division deep.
        x, a = inner
        return whole + (x + (rest - _atom(monomial[0])) * a) // (a * divisor)
    common = math.gcd(divisor, *(f for m, f in rest.terms if m))
    reduced = _polynomial((m, f // common) for m, f in rest.terms)
    return whole + _atom(Call("floordiv", reduced, divisor // common))


def _is_dim(other: object) -> bool:
    """Anything else, such as a tensor, gets to apply its own operator."""
    return isinstance(other, _DIM_TYPES)


def _atom(atom: Symbol | Call) -> Expr:
    return Expr((((atom,), 1),))


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), int(dim)),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        key = tuple(sorted(monomial, key=str)) if len(monomial) > 1 else monomial
        sums[key] = sums.get(key, 0) + factor
    kept = [(monomial, factor) for monomial, factor in sums.items() if factor]
    if not any(monomial for monomial, _ in kept):
        return sum(factor for _, factor in kept)
    kept.sort(key=lambda term: (-len(term[0]), [str(atom) for atom in term[0]]))
    return Expr(tuple(kept))
