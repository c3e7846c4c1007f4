"""Hands a segment's launches to a GPU's queue, a burst at a time, and waits for them."""

import time
from collections.abc import Iterable
from functools import partial

import numpy as np

from stolon.backends.gpu.abi import CHECK_BITS
from stolon.backends.gpu.command_queue import CommandQueue
from stolon.backends.gpu.device import GpuArray
from stolon.backends.gpu.driver import DeviceAddress, GpuEvent
from stolon.backends.gpu.segment import STATUS_BYTES, GpuCall, GpuTable, SizedCalls
from stolon.backends.gpu.transfers import transfer
from stolon.core.dtypes import I64, U8
from stolon.core.guards import Bindings
from stolon.program.program import TRANSFER
from stolon.runtime.executor.linked_segment import Arrays, LinkedSegment, failure, show
from stolon.runtime.executor.request import NEVER_GIVES_WAY, Request, never
from stolon.system.interrupts import allowed

BURST = 64  # launches. Timeouts and priorities are attended to between bursts, while the next is queued
MOST_REPLAYED = 32 * BURST


class LinkedGpuSegment(LinkedSegment):
    def drive(
        self,
        table: GpuTable,
        sized: SizedCalls,
        workspace: int,
        arrays: Arrays,
        bindings: Bindings,
        request: Request,
        position: int = 0,
    ) -> int:
        addresses = tuple(x.address if isinstance(x, GpuArray) else x.ctypes.data for x in arrays)
        launches, trace = table.segment.launches, self.host.trace
        can_replay = (
            not trace and len(sized.order) <= MOST_REPLAYED and all(x.family != TRANSFER for x in launches)
        )
        with table.gpu.borrow_queue(0 if request.priority == NEVER_GIVES_WAY else request.priority) as queue:
            submission = _Submission(table, queue, workspace, bindings, timed=bool(trace))
            if table.has_checks:
                queue.native.zero(workspace, STATUS_BYTES)
            behind: GpuEvent | None = None
            # CUDA's own queues let a more urgent run by, so there only a timeout needs bursts.
            is_whole = can_replay and request.stop is never and table.gpu.driver.target.dialect == "cuda"
            for start in range(0, len(sized.order), burst := MOST_REPLAYED if is_whole else BURST):
                if start:
                    mark, behind = behind, queue.native.mark()
                    if mark:
                        mark.synchronize()
                    with allowed():
                        self.host.priority_gate.give_way(request.priority, request.stop)
                feed = partial(
                    submission.feed, table.calls(sized, slice(start, start + burst), workspace, addresses)
                )
                if can_replay:
                    queue.native.replay((sized, start, burst, workspace, addresses), table.module, feed)
                else:
                    feed()
            submission.check()
        if trace:
            flops = table.flops(bindings)
            for number, start, end in submission.spans():
                show(trace, launches[number], start, end, flops[number], device=table.gpu.name)
        request.stop()
        return 0


class _Submission:
    def __init__(
        self, table: GpuTable, queue: CommandQueue, workspace: int, bindings: Bindings, timed: bool
    ) -> None:
        self._table, self._queue, self._bindings = table, queue, bindings
        self._status = DeviceAddress(workspace)
        self._marks: list[tuple[int, GpuEvent]] = []
        if timed:  # ties the device's clock to the host's
            self._marks.append((0, queue.native.mark()))
            self._marks[0][1].synchronize()
        self._started = time.perf_counter_ns()

    def feed(self, calls: Iterable[GpuCall]) -> None:
        table, queue = self._table, self._queue.native
        for number, groups, arguments in calls:
            launch = table.segment.launches[number]
            if launch.family != TRANSFER:
                assert isinstance(launch.grain, int)
                queue.launch(
                    table.module, launch.kernel, groups, launch.grain, [*arguments, self._status, number]
                )
            elif check := transfer(self._queue, launch.kernel, groups, *arguments):
                self.check()  # an earlier failure may be the cause
                raise failure(launch, check, self._bindings)
            if self._marks:
                self._marks.append((number, queue.mark()))

    def check(self) -> None:
        if not self._table.has_checks:
            return
        status = np.empty(1, I64)
        self._queue.download(self._status, STATUS_BYTES, lambda piece, _: np.copyto(status.view(U8), piece))
        if status[0]:
            number, check = divmod(int(status[0]), 1 << CHECK_BITS)
            raise failure(self._table.segment.launches[number], check, self._bindings)

    def spans(self) -> Iterable[tuple[int, int, int]]:
        """Each launch with its start and its end on the host's clock."""
        (_, first), start = self._marks[0], self._started
        for number, mark in self._marks[1:]:
            yield number, start, (start := self._started + mark.nanoseconds_since(first))
