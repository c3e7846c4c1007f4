"""What a model needs for given input shapes, worked out without running it."""

from contextlib import suppress
from dataclasses import dataclass, field

from stolon.core.dims import Dim, evaluate
from stolon.core.guards import Bindings
from stolon.core.sizes import format_size
from stolon.program.program import CPU, Copy, Program
from stolon.runtime.calls.binding import weight_bytes
from stolon.runtime.executor.executable import Executable
from stolon.system import forks


@dataclass(frozen=True)
class Summary:
    """Sizes leave out whatever depends on data, and an output's size that does is None."""

    weight_bytes: int
    workspace_bytes: int
    workspace_lower_bound: int
    min_memory_bytes: int
    kernels: int
    copies: int
    host_ops: list[str]
    fallback_ops: list[str]
    stages: list[str]
    output_shapes: dict[str, tuple[int | None, ...] | None]
    fitting: list[str] = field(default_factory=list)  # what a run does to keep the memory limit

    def __str__(self) -> str:
        lower_bound = format_size(self.workspace_lower_bound)
        rows = [
            ("weights", format_size(self.weight_bytes)),
            ("workspace", f"{format_size(self.workspace_bytes)} (lower bound {lower_bound})"),
            ("least memory", f"{format_size(self.min_memory_bytes)} ({self.min_memory_bytes} bytes)"),
            *([("under the limit", ", ".join(self.fitting))] if self.fitting else ()),
            ("kernels", str(self.kernels)),
            *([("copies between devices", str(self.copies))] if self.copies else ()),
            ("host operators", ", ".join(self.host_ops) or "none"),
            ("fallback operators", ", ".join(self.fallback_ops) or "none"),
            *((f"stage {index}", text) for index, text in enumerate(self.stages) if len(self.stages) > 1),
            *((f"output {name}", _shape(shape)) for name, shape in self.output_shapes.items()),
        ]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def workspace_sizes(executable: Executable, bindings: Bindings) -> tuple[int, int]:
    """The bytes that a run with no limit takes, and their lower bound."""
    workspace = lower_bound = 0
    for table, sizes in executable.tables_with_bindings(bindings):
        with suppress(KeyError):
            workspace = max(workspace, table.sized(sizes).workspace_bytes)
            lower_bound = max(lower_bound, table.lower_bound(sizes))
    return workspace, lower_bound


def summarise(executable: Executable, bindings: Bindings, limit: int | None = None) -> Summary:
    with forks.excluded():
        from stolon.runtime.offload.planning.plans import planner_of  # a plain run never needs it

    program = executable.program
    workspace, lower_bound = workspace_sizes(executable, bindings)
    measures = []
    if limit is not None and (plan := planner_of(executable).plan(bindings, limit)):
        measures, tables = plan.measures(), [x.arrangement.table for x in plan.segments.values()]
        if plan.is_complete:
            workspace = max((table.sized(plan.bindings).workspace_bytes for table in tables), default=0)
            lower_bound = max((table.lower_bound(plan.bindings) for table in tables), default=0)
    elif limit is not None:
        measures = ["does not fit"]

    def size(dim: Dim) -> int | None:
        with suppress(KeyError):
            return max(evaluate(dim, bindings), 0)
        return None

    shapes: dict[str, tuple[int | None, ...] | None] = {port.name: None for port in program.signature.outputs}
    for port, output in zip(program.signature.outputs, program.outputs or (), strict=False):
        shapes[port.name] = None if port.is_boxed else tuple(map(size, output.shape))
    parts = executable.with_bodies()
    calls = [call for call in executable.host_calls() if call.op != "bind" and call.device == CPU]
    return Summary(
        weight_bytes=weight_bytes(parts),
        workspace_bytes=workspace,
        workspace_lower_bound=lower_bound,
        min_memory_bytes=planner_of(executable).least(bindings),
        kernels=sum(len(table.segment.launches) for part in parts for table in part.tables),
        copies=sum(_copies(part.program) for part in parts),
        host_ops=sorted({call.origin.op_type for call in calls}),
        fallback_ops=sorted({name for part in parts for name in part.program.fallback_ops}),
        stages=[executable.device.name],
        output_shapes=shapes,
        fitting=measures,
    )


def _copies(program: Program) -> int:
    """Between devices, in a run that is fed from the host and returns its outputs there."""
    downloads = sum(program.slots[slot].device != CPU for slot in program.output_slots)
    return downloads + sum(isinstance(step, Copy) for step in program.steps)


def _shape(shape: tuple[int | None, ...] | None) -> str:
    return "?" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
