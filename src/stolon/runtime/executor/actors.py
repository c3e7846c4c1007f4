"""A program's steps as actors, and the edges between them.

A data edge carries a tensor. A control edge only orders: it runs from a step that reveals sizes, or
that checks guards, to the steps that may rely on those, and from all others to one that overwrites state.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from stolon.core.dims import symbol, symbols_in
from stolon.core.dtypes import Array
from stolon.core.guards import Bindings
from stolon.program.program import HostCall, Segment, Step
from stolon.runtime.executor.request import Request


class Region(NamedTuple):
    """Steps that are one actor, because the native driver can run them with no Python between."""

    steps: Sequence[Segment | HostCall]
    reads: tuple[int, ...]
    creates: tuple[int, ...]


class Behaviour(Protocol):
    step: Any
    name: str

    def symbols(self) -> set[str]: ...
    def fire(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> None:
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
        step: Step | Region = actor.behaviour.step
        needs = (*step.reads, *map(label_of, actor.behaviour.symbols()))
        if isinstance(step, Segment) and step.overwrites_state:
            barrier = list(range(index))
        for earlier in {*barrier, *(makers[need] for need in needs if need in makers)}:
            actors[earlier].successors.append(index)
            actor.waits_for += 1
        makers.update(dict.fromkeys(step.creates, index))
        for call in revealing(step):
            makers[str(call.label)] = index
            barrier = barrier if _only_types_its_results(call) else [index]
    return actors


def revealing(step: Step | Region) -> list[HostCall]:
    """The calls in it that yield bindings."""
    parts = step.steps if isinstance(step, Region) else [step]
    return [part for part in parts if isinstance(part, HostCall) and part.label is not None]


def _only_types_its_results(step: HostCall) -> bool:
    """Whether each guard equates another size of the step's results with something that is known already.

    Nothing about any other tensor follows from such guards, so a step that does not use the results need not
    wait for them. From `n <= a` and `n == b`, in contrast, a kernel may conclude that `b <= a`.
    """
    pinned: set[str] = set()
    for guard in step.guards:
        own = [name for name in symbols_in(guard.left, guard.right) if label_of(name) == step.label]
        if step.op == "bind" or guard.relation != "==" or len(own) != 1 or own[0] in pinned:
            return False
        if guard.left != symbol(own[0]) or own[0] in symbols_in(guard.right):
            return False
        pinned.add(own[0])
    return True


def label_of(name: str) -> str:
    """The step that reveals a symbol."""
    return name.rpartition("[" if name.endswith("]") else "/")[0]
