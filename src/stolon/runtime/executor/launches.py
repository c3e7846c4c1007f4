"""What a launch means to the user: as an error, and in a profile."""

from stolon.backends.cpu.abi import TRANSFER_FAILED, Record
from stolon.backends.cpu.segment import SegmentTable
from stolon.core.dims import evaluate
from stolon.core.dtypes import I64
from stolon.core.errors import DeviceError, InputError, StolonError
from stolon.core.guards import Bindings
from stolon.memory.arrays import view
from stolon.observe.trace import Trace
from stolon.program.program import TRANSFER, Launch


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


def show_stamped(trace: Trace, table: SegmentTable, workspace: int, start: int, bindings: Bindings) -> None:
    """The driver stamps every record. The first kernel of a native loop is charged with all its turns."""
    records = view(workspace, I64, [max(table.launches) + Record.ARGUMENTS])
    for (position, launch), flops in zip(table.launches.items(), table.flops(bindings), strict=True):
        if (end := int(records[position + Record.FINISHED])) > start:
            show(trace, launch, start, end, flops)
            start = end
