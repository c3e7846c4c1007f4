"""Hands a segment's table to the native driver, and attends to it each time that it comes back."""

import time

from stolon.backends.cpu.abi import TRANSFER_FAILED, Record
from stolon.backends.cpu.segment import SegmentTable, SizedSegment
from stolon.core.dims import evaluate
from stolon.core.dtypes import I64, Array
from stolon.core.errors import DeviceError, InputError, StolonError
from stolon.core.guards import Facts
from stolon.memory.arrays import view
from stolon.observe.trace import Trace
from stolon.program.program import TRANSFER, Launch
from stolon.runtime.request import Request
from stolon.runtime.resources import Shared


def drive(
    table: SegmentTable,
    sized: SizedSegment,
    workspace: int,
    arrays: tuple[Array, ...],
    facts: Facts,
    request: Request,
    shared: Shared,
    name: str,
) -> None:
    threads, trace, priority = table.pool, shared.device.trace, request.priority
    if not threads.started:
        threads.start()
    position, started = 0, time.monotonic_ns() if trace else 0
    while (position := threads.run(sized.address, workspace, arrays, position, priority)) > 0:
        if launch := table.launches.get(position):
            shared.recorder.record(name, f"reached {launch.origin}")
        shared.device.precedence.give_way(priority, request.stop)
    if position < 0:
        check, position = divmod(~position, 1 << 32)
        raise _failure(table.launches[position], check, facts)
    if trace:
        _trace_kernels(table, trace, workspace, started, facts)


def _failure(launch: Launch, check: int, facts: Facts) -> StolonError:
    if check == TRANSFER_FAILED:
        action = "read from the cache's folder" if launch.writes else "write the swap file; is the disk full?"
        return DeviceError(f"{launch.origin}: cannot {action}")
    origin, extent = launch.checks[check - 1]
    return InputError(f"{origin}: an index is out of range for an axis of size {evaluate(extent, facts)}")


def _trace_kernels(table: SegmentTable, trace: Trace, workspace: int, start: int, facts: Facts) -> None:
    """The driver stamps every record. The first kernel of a native loop is charged with all its turns."""
    records = view(workspace, I64, [max(table.launches) + Record.ARGUMENTS])
    for (position, launch), flops in zip(table.launches.items(), table.flops(facts), strict=True):
        if (end := int(records[position + Record.FINISHED])) > start:
            if launch.family == TRANSFER:
                trace.span("copy", launch.kernel.replace("_", " "), start, end, node=launch.origin.name)
            else:
                details = {"operator": launch.origin.op_type, "kernel": launch.kernel, "flops": flops}
                trace.span("kernel", launch.origin.name, start, end, **details)
            start = end
