"""A program's steps as actors, and the edges between them.

A data edge carries a tensor. A control edge only orders: it runs from a step that reveals sizes, or
that checks guards, to the steps that rely on those.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from stolon.core.dims import Expr, symbols_in
from stolon.core.dtypes import Array
from stolon.core.guards import Facts
from stolon.program.program import HostCall, Step
from stolon.runtime.request import Request


class Behaviour(Protocol):
    step: Any
    name: str

    def symbols(self) -> set[str]: ...
    def fire(self, arrays: dict[int, Array], facts: Facts, request: Request) -> None:
        """Read `step.reads` from `arrays`, and add `step.creates`."""


@dataclass(eq=False)
class Actor:
    behaviour: Behaviour
    waits_for: int = 0
    successors: list[int] = field(default_factory=list)
    seconds: float = math.inf  # that it last took, which says whether it is worth a thread


def connect(behaviours: Sequence[Behaviour]) -> list[Actor]:
    actors = [Actor(behaviour) for behaviour in behaviours]
    makers: dict[int | str, int] = {}  # of slots, and of the symbols under a label
    barrier: list[int] = []
    for index, actor in enumerate(actors):
        step: Step = actor.behaviour.step
        needs = (*step.reads, *map(_label_of, actor.behaviour.symbols()))
        for earlier in {*barrier, *(makers[need] for need in needs if need in makers)}:
            actors[earlier].successors.append(index)
            actor.waits_for += 1
        makers.update(dict.fromkeys(step.creates, index))
        if isinstance(step, HostCall) and step.label is not None:
            makers[step.label] = index
            # Any later step may rely on a guard that is not about this step's own results.
            about = ({*map(_label_of, symbols_in(guard.left, guard.right))} for guard in step.guards)
            barrier = [index] if any(step.label not in labels for labels in about) else barrier
    return actors


def symbols_within(attribute: object) -> Iterator[str]:
    if isinstance(attribute, Expr):
        yield from symbols_in(attribute)
    elif isinstance(attribute, tuple):
        for part in attribute:
            yield from symbols_within(part)


def _label_of(symbol: str) -> str:
    return symbol.rpartition("[" if symbol.endswith("]") else "/")[0]
