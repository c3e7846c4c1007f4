"""A region as one launch table, and a run of that."""

import numpy as np

from stolon.backends.cpu.instructions import Halt, Jump, Label, range_of
from stolon.backends.cpu.segment import SizedSegment
from stolon.core.dims import evaluate
from stolon.core.dtypes import U8, Array
from stolon.core.guards import Bindings
from stolon.memory.arrays import view
from stolon.runtime.executor.actors import Region, revealing
from stolon.runtime.executor.linked_segment import LinkedSegment
from stolon.runtime.executor.regions.inlining import inline
from stolon.runtime.executor.regions.scope import Linked, Namespace, Scope, copy
from stolon.runtime.executor.regions.table import RegionTable
from stolon.runtime.executor.request import Request
from stolon.runtime.executor.segment_actor import SegmentActor

# Beyond this workspace, a return to Python costs nothing beside the work, and exact sizes save memory.
MOST_BYTES = 32 << 20
MOST_BYTES_WITH_A_BODY = 2 << 30  # which may be light, and only take many turns


class NativeRegion:
    def __init__(self, executable: Linked, region: Region) -> None:
        scope, slots = Scope(names := Namespace(executable), executable), executable.program.slots
        inline(scope, region.steps)
        homes = {slot: scope.address(slot).slot for slot in region.creates}
        fixed = [x for x, home in homes.items() if home == x and names.slots[x].size == slots[x].size]
        self._kept = {slot: home for slot, home in homes.items() if slot not in fixed}
        nothing = names.empty(U8, (0,))
        last = copy(nothing, nothing, revealing(region)[0].origin)  # lifetimes are counted in launches
        code = [*scope.code, Jump(done := Label()), scope.failed, Halt(), done, last]
        self._table = table = RegionTable(
            code, names, executable.threads, region.reads, fixed, self._kept.values()
        )
        shared, self._slots, self._revealed = executable.resources.shared, slots, scope.symbols
        segment = LinkedSegment(table, lambda *_: table, shared.host, shared.pool, shared.recorder)
        self._actor = SegmentActor(segment, slots, executable.handed_over, executable.resources)
        self._most_bytes = MOST_BYTES_WITH_A_BODY if any(x.bodies for x in revealing(region)) else MOST_BYTES
        self._ranges = self._narrowest = {
            name: end for x in table.ranged for name, end in zip(range_of(x), (0, 1), strict=True)
        }

    def run(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> bool:
        """False if it gave up, having changed nothing. A size that outgrows its range only moves the run."""
        for ranges in (learnt := self._ranges), self._narrowest:
            try:
                return self._run(arrays, bindings, bindings | ranges, request)
            except (MemoryError, OverflowError):  # perhaps only for ranges that other inputs needed
                self._ranges = self._narrowest
                if learnt is self._narrowest:
                    break
        return False

    def _run(self, arrays: dict[int, Array], bindings: Bindings, known: Bindings, request: Request) -> bool:
        table, segment, sized = self._table, self._actor.segment, self._sized(known)
        if min(sized.counts, default=0) < 0:  # a guard in the region is going to fail
            return False
        counts = zip(table.segment.creates, sized.counts, strict=True)
        results = {slot: self._actor.result(slot, count, request) for slot, count in counts}
        passed = (*(arrays[slot] for slot in table.segment.reads), *results.values())
        workspace = segment.pool.borrow(sized.workspace_bytes, segment.name)
        widened: dict[str, int] = {}
        has_ended = False
        try:
            position = segment.drive(table, sized, workspace.address, passed, known, request)
            while position:
                if (register := table.halted_for(position)) is None:
                    return False
                widened |= _range_with(register, table.registers_in(workspace.address)[register])
                larger = self._sized(known := known | widened)
                old, workspace = workspace, segment.pool.allocate(larger.workspace_bytes, segment.name)
                table.move(position, passed, (sized, old.address), (larger, workspace.address))
                segment.pool.free(old)
                sized = larger
                request.stop()
                position = segment.drive(table, sized, workspace.address, passed, known, request, position)
            known |= table.registers_in(workspace.address)
            bindings.update({name: evaluate(size, known) for name, size in self._revealed.items()})
            for slot, home in self._kept.items():
                results[slot] = self._actor.result(slot, evaluate(self._slots[slot].size, bindings), request)
                kept = view(table.address_of(home, sized, workspace.address), U8, [results[slot].nbytes])
                np.copyto(results[slot].reshape(-1).view(U8), kept)
            has_ended = True
        finally:
            segment.pool.leave_spare(workspace)
            if widened and not has_ended:  # a runaway loop may have filled gigabytes before it was stopped
                segment.pool.trim()
        if widened:
            self._ranges = self._ranges | widened
        arrays.update(results)
        return True

    def _sized(self, bindings: Bindings) -> SizedSegment:
        sized = self._table.sized(bindings)
        assert isinstance(sized, SizedSegment)
        if sized.workspace_bytes > self._most_bytes:
            raise MemoryError
        return sized


def _range_with(register: str, value: int) -> dict[str, int]:
    """The end that has to move. It at least doubles, so a size that keeps growing moves the run ever less."""
    low, high = range_of(register)
    end = 1 << (abs(value) - 1).bit_length()
    return {high: end} if value > 0 else {low: -end}
