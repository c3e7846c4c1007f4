"""Decisions about sizes that are not known yet.

A question is answered by proof where there is one. Otherwise it is answered from the facts of a run
whose guard failed, or by a guess, and the answer becomes a guard.
"""

from collections import defaultdict
from collections.abc import Mapping

from stolon.core.dims import Dim, Expr, bounds, evaluate, symbol, symbols_in
from stolon.core.guards import Guard, Relation
from stolon.ir.primitive import Mismatch

TYPICAL_SIZE = 64  # what a guess takes an unknown size to be
_NEGATION: dict[Relation, Relation] = {"==": "!=", "!=": "==", "<=": ">", ">": "<="}


class Undecided(Exception):
    """Building cannot go on without a value that only a run can supply."""


class Assumptions:
    def __init__(self, facts: Mapping[str, int] | None = None) -> None:
        self.facts = facts or {}
        self.guards: dict[str, list[Guard]] = {"": []}
        self.aliases: dict[str, Dim] = {}  # symbols that were taken to equal something simpler
        self.place = ""  # the start of a requirement's error message
        self._recent = self.guards[""]
        self._answers: dict[tuple[Dim, Relation], bool] = {}

    def after(self, label: str) -> None:
        """From here on, guards are checked once the node `label` has run."""
        self._recent = self.guards[label] = []

    def equal(self, a: Dim, b: Dim, *, likely: bool = False) -> bool:
        return self._decide(Guard(a, "==", b), likely)

    def at_most(self, a: Dim, b: Dim, *, likely: bool | None = None) -> bool:
        return self._decide(Guard(a, "<=", b), likely)

    def require_equal(self, a: Dim, b: Dim, error: str) -> None:
        self._require(Guard(a, "==", b, error))

    def require_at_most(self, a: Dim, b: Dim, error: str) -> None:
        self._require(Guard(a, "<=", b, error))

    def known(self, *dims: Dim) -> bool:
        return symbols_in(*dims) <= self.facts.keys()

    def concrete(self, dim: Dim, *, guess: int | None = None) -> int:
        """Specialise on the value of `dim`. Every other value then costs a compilation."""
        if isinstance(dim, int):
            return dim
        value = evaluate(dim, self.facts) if self.known(dim) else guess
        if value is None:
            raise Undecided
        self._record(Guard(dim, "==", value))
        return value

    def _decide(self, question: Guard, likely: bool | None) -> bool:
        answer = self._settled(question)
        if answer is None:
            if likely is None or self.known(question.left, question.right):
                answer = question.holds(defaultdict(lambda: TYPICAL_SIZE, self.facts))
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
        difference = question.left - question.right
        low, high = bounds(difference)
        if low > 0 or high < 0 or low == high or (question.relation == "<=" and high == 0):
            return low == high == 0 if question.relation == "==" else high <= 0
        return self._answers.get((difference, question.relation))

    def _record(self, guard: Guard) -> None:
        difference = guard.left - guard.right
        if self._answers.get((difference, guard.relation)):
            return
        self._recent.append(guard)
        self._answers[difference, guard.relation] = True
        self._answers[difference, _NEGATION[guard.relation]] = False
        if guard.relation == "==" and isinstance(difference, Expr) and len(self.guards) == 1:
            self._note_alias(difference)

    def _note_alias(self, difference: Expr) -> None:
        names = sorted(symbols_in(difference), key=lambda name: (len(name), name))
        if len(names) == 2 and symbol(names[0]) - symbol(names[1]) in (difference, -difference):
            self.aliases.setdefault(names[1], symbol(names[0]))
