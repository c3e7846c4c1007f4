"""The actor of a region. It runs its steps in the native driver if it can, and otherwise one by one.

The second way serves whatever is unusual: it raises the errors, and compiles the variants that a body lacks.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, groupby

from stolon.core.dtypes import BOX, Array
from stolon.core.errors import InputError, MemoryLimitError
from stolon.core.guards import Bindings
from stolon.program.program import HostCall, Program, Segment
from stolon.runtime.executor.actors import Behaviour, Region, connect, revealing
from stolon.runtime.executor.regions.inlining import can_inline
from stolon.runtime.executor.regions.native import NativeRegion
from stolon.runtime.executor.regions.scope import Linked, NotNative
from stolon.runtime.executor.request import Request, Stop, never
from stolon.runtime.executor.scheduler import Run
from stolon.system import forks

MOST_LAUNCHES = 64  # in a segment. Beside more, a return to Python costs nothing


def with_regions(executable: Linked, steps: Sequence[Behaviour], first: int) -> list[Behaviour]:
    """A region starts at a step that reveals something, and none starts before `first`."""
    program = executable.program
    suitable = {
        index
        for index, step in enumerate(program.steps[first:], first)
        if can_inline(step, program)
        and not (isinstance(step, Segment) and len(step.launches) > MOST_LAUNCHES)
    }
    while leaking := {x for run in _runs(program, suitable) for x in _with_outer_sequences(program, run)}:
        suitable -= leaking
    joined = list(steps)
    for run in reversed(_runs(program, suitable)):
        members = steps[run.start : run.stop]
        joined[run.start : run.stop] = [RegionActor(executable, members, _read_after(program, run))]
    return joined


def _runs(program: Program, suitable: set[int]) -> list[range]:
    """Of neighbouring steps. One that would only read sizes is left to Python."""
    runs = []
    for suits, group in groupby(range(len(program.steps)), suitable.__contains__):
        run = [*dropwhile(lambda index: not revealing(program.steps[index]), group)]
        steps = [program.steps[index] for index in run]
        if suits and not all(isinstance(step, HostCall) and step.op == "bind" for step in steps):
            runs.append(range(run[0], run[-1] + 1))
    return runs


def _with_outer_sequences(program: Program, run: range) -> list[int]:
    """The steps that take a sequence from outside the run, or give one. Python has those as lists."""
    made = {slot for index in run for slot in program.steps[index].creates}
    inner = made - _read_after(program, run)
    used = {index: {*program.steps[index].reads, *program.steps[index].creates} - inner for index in run}
    return [index for index, slots in used.items() if any(program.slots[x].dtype == BOX for x in slots)]


def _read_after(program: Program, run: range) -> set[int]:
    return {slot for step in program.steps[run.stop :] for slot in step.reads}.union(program.output_slots)


class RegionActor:
    """`needed` are the slots that anything after it reads."""

    def __init__(self, executable: Linked, members: Sequence[Behaviour], needed: set[int]) -> None:
        made = [slot for x in members for slot in x.step.creates]
        reads = [slot for x in members for slot in x.step.reads]
        given = tuple(dict.fromkeys(slot for slot in reads if slot not in made))
        self.step = Region([x.step for x in members], given, tuple(slot for slot in made if slot in needed))
        self.name = members[0].name + " and what follows" * (len(members) > 1)
        self._executable, self._resources = weakref.proxy(executable), executable.resources
        self._actors, self._readers = connect(members), dict(Counter([*reads, *self.step.creates]))
        # A call's result may be a feed or a weight, and the caller takes a region's outputs as they are.
        outputs = set(executable.program.output_slots)
        self._borrowed = outputs.intersection(slot for call in revealing(self.step) for slot in call.creates)
        self._linked: tuple[list[object], NativeRegion | None] | None = None

    def symbols(self) -> set[str]:
        return {name for actor in self._actors for name in actor.behaviour.symbols()}

    def is_native(self) -> bool:
        return self._native(never) is not None

    def fire(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> None:
        with suppress(MemoryLimitError, InputError):  # exact sizes take less, and steps say where it was
            if (native := self._native(request.stop)) and native.run(arrays, bindings, request):
                return
        own = {slot: arrays[slot] for slot in self.step.reads}
        Run(self._actors, self._readers, self._resources.shared, own, bindings, request).finish()
        arrays.update({x: own[x].copy() if x in self._borrowed else own[x] for x in self.step.creates})

    def _native(self, stop: Stop) -> NativeRegion | None:
        """It is linked again whenever a body has gained a variant, or its weights have moved."""
        if not self._resources.memory.runs_regions:
            return None
        bodies = (name for call in revealing(self.step) for name in call.bodies)
        parts = [*_weights_and_code(self._executable, bodies, stop)]
        if not (linked := self._linked) or [*map(id, linked[0])] != [*map(id, parts)]:
            try:
                with forks.excluded(stop):
                    linked = parts, NativeRegion(self._executable, self.step)
            except (NotNative, OverflowError):
                linked = parts, None
            self._linked = linked
        return linked[1]


def _weights_and_code(executable: Linked, bodies: Iterable[str], stop: Stop) -> Iterator[object]:
    for name in bodies:
        for variant in executable.variants_of(name, stop):
            yield from (variant.weights, variant.code)
            yield from _weights_and_code(variant, variant.program.bodies, stop)
