"""Hands a segment's table to the native driver, and attends to it each time that it comes back."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from stolon.backends.cpu.abi import Record
from stolon.backends.cpu.segment import SegmentTable
from stolon.backends.layout import Layout
from stolon.core.dtypes import I64, Array
from stolon.core.guards import Facts
from stolon.memory.arrays import view
from stolon.observe.trace import Trace
from stolon.runtime.early_outputs import EarlyOutputs
from stolon.runtime.launches import failure, show
from stolon.runtime.request import Request
from stolon.runtime.resources import Shared

if TYPE_CHECKING:
    from stolon.backends.gpu.segment import GpuTable


def drive(
    table: Layout[Any],
    sized: Any,
    workspace: int,
    arrays: tuple[Array, ...],
    facts: Facts,
    request: Request,
    shared: Shared,
    name: str,
    early: Mapping[int, int] = {},
) -> None:
    if not isinstance(table, SegmentTable):
        from stolon.runtime import gpu_driving  # a model on the CPU starts without it

        gpu_driving.drive_gpu(cast("GpuTable", table), sized, workspace, arrays, facts, request, shared)
        return
    threads, trace, priority = table.pool, shared.host.trace, request.priority
    if not threads.started:
        threads.start()
    position, started = 0, time.monotonic_ns() if trace else 0
    outputs = EarlyOutputs(table, arrays, early, request) if request.on_finished else None
    while (position := threads.run(sized.address, workspace, arrays, position, priority)) > 0:
        if launch := table.launches.get(position):
            shared.recorder.record(name, f"reached {launch.origin}")
        if outputs:
            outputs.reach(position)
        shared.host.precedence.give_way(priority, request.stop)
    if position < 0:
        check, position = divmod(~position, 1 << 32)
        raise failure(table.launches[position], check, facts)
    if trace:
        _trace_kernels(table, trace, workspace, started, facts)
    if outputs:
        outputs.reach(0)


def _trace_kernels(table: SegmentTable, trace: Trace, workspace: int, start: int, facts: Facts) -> None:
    """The driver stamps every record. The first kernel of a native loop is charged with all its turns."""
    records = view(workspace, I64, [max(table.launches) + Record.ARGUMENTS])
    for (position, launch), flops in zip(table.launches.items(), table.flops(facts), strict=True):
        if (end := int(records[position + Record.FINISHED])) > start:
            show(trace, launch, start, end, flops)
            start = end
