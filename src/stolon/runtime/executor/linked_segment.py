"""A segment's kernels on their device, and what a launch means to the user as an error or in a profile."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from stolon.backends.cpu.abi import HALTED, TRANSFER_FAILED, Record
from stolon.backends.cpu.device import Device, cpu
from stolon.backends.cpu.segment import SegmentTable
from stolon.backends.layout import LaunchTable
from stolon.core.dims import evaluate
from stolon.core.dtypes import I64
from stolon.core.errors import DeviceError, InputError, StolonError
from stolon.core.guards import Bindings
from stolon.memory.arrays import view
from stolon.memory.pool import Pool
from stolon.observe.recorder import FlightRecorder
from stolon.observe.trace import Trace
from stolon.program.program import TRANSFER, Launch, Segment, Slot
from stolon.runtime.executor.early_outputs import EarlyOutputs
from stolon.runtime.executor.request import Request

Arrays: TypeAlias = tuple[Any, ...]  # those that a segment reads, and then those that it creates

# Makes a table of a program's kernels, given the weights that the launches name.
Link: TypeAlias = Callable[[Segment, Sequence[Slot], Any], LaunchTable]


class LinkedSegment:
    """On the CPU. `link` has made `table`, and can make others of the same kernels."""

    def __init__(
        self, table: LaunchTable, link: Link, device: Device, pool: Pool, recorder: FlightRecorder
    ) -> None:
        self.table, self.link, self.device, self.pool = table, link, device, pool
        self.host, self._recorder = cpu(), recorder
        self.in_use: LaunchTable | None = table  # under a limit, the last that ran in its place
        self.early: dict[int, int] = {}  # the outputs that no later step needs or could make again
        first, last = (table.segment.launches[end].origin for end in (0, -1))
        self.name = f"the kernels of {first}" if first == last else f"the kernels from {first} to {last}"

    def drive(
        self,
        table: Any,
        sized: Any,
        workspace: int,
        arrays: Arrays,
        bindings: Bindings,
        request: Request,
        position: int = 0,
    ) -> int:
        """Has the native driver walk `table`, its own or a rearranged one. It returns about every 20 ms.

        Here that is a `SegmentTable` with its `SizedSegment`. A GPU's segment has its own of each.
        Gives the position at which the table halted, or 0.
        """
        threads, host, priority = table.thread_pool, self.host, request.priority
        if not threads.started:
            threads.start()
        started = time.perf_counter_ns() if (trace := host.trace) else 0
        outputs = EarlyOutputs(table, arrays, self.early, request) if request.on_finished else None
        while (position := threads.run(sized.address, workspace, arrays, position, priority)) > 0:
            if launch := table.launches.get(position):
                self._recorder.record(self.name, f"reached {launch.origin}")
            if outputs:
                outputs.reach(position)
            host.priority_gate.give_way(priority, request.stop)
        if position < 0:
            check, position = divmod(~position, 1 << 32)
            if check != HALTED:
                raise failure(table.launches[position], check, bindings | table.registers_in(workspace))
        if trace:
            _show_stamped(trace, table, workspace, started, bindings)
        if outputs:
            outputs.reach(0)
        return position


def failure(launch: Launch, check: int, bindings: Bindings) -> StolonError:
    if check == TRANSFER_FAILED:
        action = "read from the cache's folder" if launch.writes else "write the swap file; is the disk full?"
        return DeviceError(f"{launch.origin}: cannot {action}")
    origin, extent = launch.checks[check - 1]
    return InputError(f"{origin}: an index is out of range for an axis of size {evaluate(extent, bindings)}")


def show(trace: Trace, launch: Launch, start: int, end: int, flops: int, **details: object) -> None:
    if launch.family == TRANSFER:
        trace.span("copy", launch.kernel.replace("_", " "), start, end, node=launch.origin.name, **details)
    else:
        details |= {"operator": launch.origin.op_type, "kernel": launch.kernel, "flops": flops}
        trace.span("kernel", launch.origin.name, start, end, **details)


def _show_stamped(trace: Trace, table: SegmentTable, workspace: int, start: int, bindings: Bindings) -> None:
    """The driver times every launch. All the turns of one in a loop are shown as a single span."""
    words = view(workspace, I64, [max(table.launches) + Record.ARGUMENTS])
    bindings = bindings | table.registers_in(workspace)
    for position, launch in table.launches.items():
        if times := int(words[position + Record.TIMES]):
            end, flops = start + int(words[position + Record.NANOSECONDS]), evaluate(launch.flops, bindings)
            tasks = -(-int(words[position + Record.UNITS]) // max(int(words[position + Record.GRAIN]), 1))
            turns = {"turns": times} if times > 1 else {}
            show(trace, launch, start, end, flops * times, tasks=tasks, **turns)
            start = end
