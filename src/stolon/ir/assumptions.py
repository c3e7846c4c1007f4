"""Decisions about sizes that are not known yet.

A question is answered by proof where there is one. Otherwise it is answered from the bindings of a run
whose guard failed, or by a guess, and the answer becomes a guard.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from stolon.core.dims import Dim, Expr, bounds, evaluate, linear_form, symbol, symbols_in
from stolon.core.guards import Guard, Relation
from stolon.core.ports import TYPICAL_SIZE
from stolon.ir.primitive import Mismatch

_NEGATION: dict[Relation, Relation] = {"==": "!=", "!=": "==", "<=": ">", ">": "<="}


class Undecided(Exception):
    """Building cannot go on without a value that only a run can supply."""


@dataclass
class _Range:
    """The values that the guards so far leave open to an expression."""

    low: int
    high: int
    holes: set[int] = field(default_factory=set)

    def restrict(self, relation: Relation, limit: int) -> None:
        if relation == "!=":
            self.holes.add(limit)
        if relation in ("==", "<="):
            self.high = min(self.high, limit)
        if relation in ("==", ">"):
            self.low = max(self.low, limit + (relation == ">"))
        while self.low in self.holes:
            self.low += 1
        while self.high in self.holes:
            self.high -= 1

    def settles(self, relation: Relation, limit: int) -> bool | None:
        if relation in ("<=", ">"):
            return None if self.low <= limit < self.high else (self.high <= limit) == (relation == "<=")
        if limit in self.holes or not self.low <= limit <= self.high:
            return relation == "!="
        return relation == "==" if self.low == self.high else None


class Assumptions:
    def __init__(self, bindings: Mapping[str, int] | None = None) -> None:
        self.bindings = bindings or {}
        self.guards: dict[str, list[Guard]] = {"": []}
        self.aliases: dict[str, Dim] = {}  # symbols that were taken to equal something simpler
        self.place = ""  # the start of a requirement's error message
        self.guesses = 0  # how many answers came from neither proof nor bindings
        self._recent = self.guards[""]
        self._ranges: dict[Dim, _Range] = {}

    def after(self, label: str) -> None:
        """From here on, guards are checked once the node `label` has run."""
        self._recent = self.guards[label] = []

    def adopt(self, label: str, guards: list[Guard]) -> None:
        """Take over the guards that another graph has at `label`."""
        self.after(label)
        for guard in guards:
            self._record(guard)

    def equal(self, a: Dim, b: Dim, *, likely: bool = False) -> bool:
        return a is b or self._decide(Guard(a, "==", b), likely)

    def at_most(self, a: Dim, b: Dim, *, likely: bool | None = None) -> bool:
        return self._decide(Guard(a, "<=", b), likely)

    def require_equal(self, a: Dim, b: Dim, error: str) -> None:
        self._require(Guard(a, "==", b, error))

    def require_at_most(self, a: Dim, b: Dim, error: str) -> None:
        self._require(Guard(a, "<=", b, error))

    def surely_equal(self, a: Dim, b: Dim) -> bool:
        """Whether that follows from the guards so far. It adds none."""
        return bool(self._settled(Guard(a, "==", b)))

    def known(self, *dims: Dim) -> bool:
        return symbols_in(*dims) <= self.bindings.keys()

    def concrete(self, dim: Dim, *, guess: int | None = None) -> int:
        """Specialise on the value of `dim`. Every other value then costs a compilation."""
        if isinstance(dim, int):
            return dim
        value: int | None
        if self.known(dim):
            value = evaluate(dim, self.bindings)
        elif (value := self._pinned(dim)) is None:
            if guess is None:
                raise Undecided
            value = guess
            self.guesses += 1
        if not self._settled(guard := Guard(dim, "==", value)):
            self._record(guard)
        return value

    def _pinned(self, dim: Expr) -> int | None:
        scale, core, offset = linear_form(dim)
        values = self._range(core)
        return scale * values.low + offset if values.low == values.high else None

    def _decide(self, question: Guard, likely: bool | None) -> bool:
        answer = self._settled(question)
        if answer is None:
            known = self.known(question.left, question.right)
            self.guesses += not known
            if known or likely is None:
                names = symbols_in(question.left, question.right)
                answer = question.holds({name: self.bindings.get(name, TYPICAL_SIZE) for name in names})
            else:
                answer = likely
            relation = question.relation if answer else _NEGATION[question.relation]
            self._record(Guard(question.left, relation, question.right))
        return answer

    def _require(self, guard: Guard) -> None:
        if isinstance(guard.left, int) and isinstance(guard.right, int):
            if not guard.holds({}):
                raise Mismatch(guard.explain({}))
        elif not self._settled(guard):
            self._record(Guard(guard.left, guard.relation, guard.right, f"{self.place}: {guard.error}"))

    def _settled(self, question: Guard) -> bool | None:
        form = self._normalised(question)
        return form if isinstance(form, bool) else form[0].settles(*form[1:])

    def _record(self, guard: Guard) -> None:
        self._recent.append(guard)
        form = self._normalised(guard)
        if not isinstance(form, bool) and form[0].settles(*form[1:]) is None:
            form[0].restrict(*form[1:])
            if guard.relation == "==":
                self._note_alias(guard.left - guard.right)

    def _normalised(self, guard: Guard) -> bool | tuple[_Range, Relation, int]:
        """The guard as a comparison of a range with a number, or its truth if no symbol can change that.

        `n > 0`, `1 <= n` and `2*n != 0` all speak of one range, so each can answer the others.
        """
        difference, relation = guard.left - guard.right, guard.relation
        if isinstance(difference, int):
            return Guard(difference, relation, 0).holds({})
        scale, core, offset = linear_form(difference)
        if relation in ("==", "!="):
            return relation == "!=" if offset % scale else (self._range(core), relation, -offset // scale)
        if scale > 0:
            return self._range(core), relation, -offset // scale
        return self._range(core), _NEGATION[relation], (offset - 1) // -scale

    def _range(self, core: Dim) -> _Range:
        if core not in self._ranges:
            self._ranges[core] = _Range(*bounds(core))
        return self._ranges[core]

    def _note_alias(self, difference: Dim) -> None:
        names = list(symbols_in(difference))
        if not all(re.fullmatch(r"in\d+\.\d+", name) for name in names):  # only inputs' sizes are declared
            return
        if len(names) == 2 and symbol(names[0]) - symbol(names[1]) in (difference, -difference):
            first, *others = sorted(set(map(self._representative, names)), key=lambda name: (len(name), name))
            self.aliases.update(dict.fromkeys(others, symbol(first)))

    def _representative(self, name: str) -> str:
        while name in self.aliases:
            name = str(self.aliases[name])
        return name
