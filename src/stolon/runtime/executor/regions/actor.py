"""The actor of a region. It runs its steps in the native driver if it can, and otherwise one by one.

The second way serves whatever is unusual: it raises the errors, and compiles the variants that a body lacks.
"""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np

from stolon.backends.cpu.instructions import Halt, Jump, Label, range_of
from stolon.backends.cpu.segment import SizedSegment
from stolon.core.dims import evaluate
from stolon.core.dtypes import U8, Array
from stolon.core.errors import MemoryLimitError
from stolon.core.guards import Bindings
from stolon.memory.arrays import view
from stolon.program.program import HostCall, Segment
from stolon.runtime.executor.actors import Behaviour, Region, connect, revealing
from stolon.runtime.executor.linked_segment import LinkedSegment
from stolon.runtime.executor.regions.inlining import can_inline, copy, inline
from stolon.runtime.executor.regions.scope import Namespace, NotNative, Placed, Scope
from stolon.runtime.executor.regions.table import RegionTable
from stolon.runtime.executor.request import Request, Stop, never
from stolon.runtime.executor.scheduler import Run
from stolon.runtime.executor.segment_actor import SegmentActor
from stolon.system import forks

# Beside more work than this, a return to Python costs nothing, and a plan for the exact sizes saves memory.
MOST_LAUNCHES = 64  # in a segment
MOST_BYTES, MOST_BYTES_WITH_A_BODY = 32 << 20, 2 << 30


def with_regions(executable: Any, steps: Sequence[Behaviour], first: int) -> list[Behaviour]:
    """A region starts at a step that reveals something, and none starts before `first`."""

    def is_small(x: Behaviour) -> bool:
        is_long = isinstance(x.step, Segment) and len(x.step.launches) > MOST_LAUNCHES
        return not is_long and can_inline(x.step, executable.program)

    joined = list(steps[:first])
    for suits, group in groupby(steps[first:], is_small):
        run = list(group)
        start = next((i for i, x in enumerate(run) if suits and revealing(x.step)), len(run))
        if all(isinstance(x.step, HostCall) and not x.step.bodies for x in run[start:]):
            start = len(run)
        joined += run[:start]
        if members := run[start:]:
            later = {slot for x in steps[steps.index(members[-1]) + 1 :] for slot in x.step.reads}
            joined.append(
                RegionActor(executable, members, later | {x.slot for x in executable.program.outputs})
            )
    return joined


class RegionActor:
    """`needed` are the slots that anything after it reads."""

    def __init__(self, executable: Any, members: Sequence[Behaviour], needed: set[int]) -> None:
        made = [slot for x in members for slot in x.step.creates]
        reads = [slot for x in members for slot in x.step.reads]
        given = tuple(dict.fromkeys(slot for slot in reads if slot not in made))
        self.step = Region([x.step for x in members], given, tuple(slot for slot in made if slot in needed))
        self.name = members[0].name + " and what follows" * (len(members) > 1)
        self._executable, self._resources = weakref.proxy(executable), executable.resources
        self._actors, self._readers = connect(members), dict(Counter([*reads, *self.step.creates]))
        self._linked: tuple[list[object], _NativeRegion | None] | None = None

    def symbols(self) -> set[str]:
        return {name for actor in self._actors for name in actor.behaviour.symbols()}

    def is_native(self) -> bool:
        return self._native(never) is not None

    def fire(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> None:
        with suppress(MemoryLimitError):  # the exact sizes take less
            if (native := self._native(request.stop)) and native.run(arrays, bindings, request):
                return
        own = {slot: arrays[slot] for slot in self.step.reads}
        Run(self._actors, self._readers, self._resources.shared, own, bindings, request).finish()
        arrays.update({slot: own[slot] for slot in self.step.creates})

    def _native(self, stop: Stop) -> "_NativeRegion | None":
        """It is linked again whenever a body has gained a variant, or its weights have moved."""
        if not self._resources.memory.runs_regions:
            return None
        bodies = (name for call in revealing(self.step) for name in call.bodies)
        parts = [*_weights_and_code(self._executable, bodies, stop)]
        if not (linked := self._linked) or [*map(id, linked[0])] != [*map(id, parts)]:
            try:
                with forks.excluded(stop):
                    linked = parts, _NativeRegion(self._executable, self.step)
            except (NotNative, OverflowError):
                linked = parts, None
            self._linked = linked
        return linked[1]


def _weights_and_code(executable: Any, bodies: Any, stop: Stop) -> Iterator[object]:
    for name in bodies:
        executable.bodies[name].load_any(stop)
        for variant in executable.variants_of(name):
            yield from (variant.weights, variant.code, *_weights_and_code(variant, variant.bodies, stop))


class _NativeRegion:
    def __init__(self, executable: Any, region: Region) -> None:
        scope, slots = Scope(names := Namespace(executable), executable), executable.program.slots
        inline(scope, region.steps)
        homes = {slot: scope.address(slot).slot for slot in region.creates}
        fixed = [x for x, home in homes.items() if home == x and names.slots[x].size == slots[x].size]
        self._kept = {slot: home for slot, home in homes.items() if slot not in fixed}
        nothing = Placed(scope.address(region.reads[0]), U8, (0,))
        last = copy(nothing, nothing, revealing(region)[0].origin)  # lifetimes are counted in launches
        code = [*scope.code, Jump(done := Label()), scope.failed, Halt(), done, last]
        self._table = table = RegionTable(
            code, names, executable.threads, region.reads, fixed, self._kept.values()
        )
        shared, self._slots, self._revealed = executable.resources.shared, slots, scope.symbols
        segment = LinkedSegment(table, lambda *_: table, shared.host, shared.pool, shared.recorder)
        self._actor = SegmentActor(segment, slots, executable.handed_over, executable.resources)
        self._most_bytes = MOST_BYTES_WITH_A_BODY if any(x.bodies for x in revealing(region)) else MOST_BYTES
        self._ranges = {
            name: end for x in table.ranged for name, end in zip(range_of(x), (0, 1), strict=True)
        }

    def run(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> bool:
        """False if it gave up, having changed nothing. A size that outgrows its range only moves the run."""
        table, segment, known = self._table, self._actor.segment, bindings | self._ranges
        if (sized := self._sized(known)) is None:
            return False
        counts = zip(table.segment.creates, sized.counts, strict=True)
        results = {slot: self._actor.result(slot, count, request) for slot, count in counts}
        passed = (*(arrays[slot] for slot in table.segment.reads), *results.values())
        workspace = segment.pool.borrow(sized.workspace_bytes, segment.name)
        try:
            position = segment.drive(table, sized, workspace.address, passed, known, request)
            while position:
                if (register := table.halted_for(position)) is None:
                    return False
                wider = _range_with(register, table.registers_in(workspace.address)[register])
                if (larger := self._sized(known := known | wider)) is None:
                    return False
                old, workspace = workspace, segment.pool.allocate(larger.workspace_bytes, segment.name)
                table.move(position, passed, (sized, old.address), (larger, workspace.address))
                segment.pool.free(old)
                sized, self._ranges = larger, self._ranges | wider
                request.stop()
                position = segment.drive(table, sized, workspace.address, passed, known, request, position)
            known |= table.registers_in(workspace.address)
            bindings.update({name: evaluate(size, known) for name, size in self._revealed.items()})
            for slot, home in self._kept.items():
                results[slot] = self._actor.result(slot, evaluate(self._slots[slot].size, bindings), request)
                kept = view(table.address_of(home, sized, workspace.address), U8, [results[slot].nbytes])
                np.copyto(results[slot].reshape(-1).view(U8), kept)
        finally:
            segment.pool.leave_spare(workspace)
        arrays.update(results)
        return True

    def _sized(self, bindings: Bindings) -> SizedSegment | None:
        try:
            sized = self._table.sized(bindings)
        except (MemoryError, OverflowError):
            return None
        assert isinstance(sized, SizedSegment)
        return sized if sized.workspace_bytes <= self._most_bytes else None


def _range_with(register: str, value: int) -> dict[str, int]:
    """The end that has to move. It at least doubles, so a size that keeps growing moves the run ever less."""
    low, high = range_of(register)
    end = 1 << (abs(value) - 1).bit_length()
    return {high: end} if value > 0 else {low: -end}
