"""A program that is ready to run: its code linked, and its weights mapped."""

from collections.abc import Sequence

import numpy as np

from stolon.backends.cpu.code import Code
from stolon.backends.cpu.segment import SegmentTable
from stolon.backends.cpu.threads import ThreadPool
from stolon.core.dims import evaluate
from stolon.core.dtypes import OBJECT, Array
from stolon.core.errors import InputError
from stolon.core.guards import Facts, Guard, GuardFailed, check
from stolon.memory.workspaces import Workspaces
from stolon.program.program import HostCall, Operand, Program, Segment
from stolon.runtime.stopping import Stop


class Executable:
    def __init__(
        self, program: Program, weights: Sequence[Array], pool: ThreadPool, workspaces: Workspaces
    ) -> None:
        self.program, self.weights, self._pool, self._workspaces = program, weights, pool, workspaces
        segments = [step for step in program.steps if isinstance(step, Segment)]
        kernels = {launch.kernel for segment in segments for launch in segment.launches}
        self._code = Code(program.objects, kernels)
        self.steps = [
            SegmentTable(step, program.slots, weights, self._code, pool)
            if isinstance(step, Segment)
            else step
            for step in program.steps
        ]
        self._constants = {slot: np.array(texts, OBJECT) for slot, texts in program.texts.items()}
        operands = [x for step in program.steps if isinstance(step, HostCall) for x in step.operands]
        for operand in (*operands, *(program.outputs or ())):
            if (weight := program.slots[operand.slot].weight) is not None:
                self._constants[operand.slot] = weights[weight].view(program.slots[operand.slot].dtype)

        # An output is handed over only if a kernel made it; others may share memory with something else.
        unclaimed = {slot for segment in segments for slot in segment.creates}
        self._handed_over = []
        for output in program.outputs or ():
            self._handed_over.append(output.slot in unclaimed)
            unclaimed.discard(output.slot)
        last_use = {slot: i for i, step in enumerate(program.steps) for slot in (*step.reads, *step.creates)}
        kept = {output.slot for output in program.outputs or ()}
        self._dead_after: list[list[int]] = [[] for _ in program.steps]
        for slot, index in last_use.items():
            if slot not in kept:
                self._dead_after[index].append(slot)

    @property
    def guards(self) -> list[Guard]:
        later = (step.guards for step in self.steps if isinstance(step, HostCall))
        return [*self.program.guards, *(guard for guards in later for guard in guards)]

    def run(self, inputs: Sequence[Array], facts: Facts, stop: Stop) -> list[Array]:
        """`facts` describe the inputs and passed the first guards. Later ones may raise `GuardFailed`."""
        arrays = self._constants | dict(enumerate(inputs))
        facts = dict(facts)
        for step, dead in zip(self.steps, self._dead_after, strict=True):
            if isinstance(step, SegmentTable):
                self._run_segment(step, arrays, facts, stop)
            else:
                _run_host_call(step, arrays, facts)
                stop()
            for slot in dead:
                del arrays[slot]
        if self.program.outputs is None:
            raise GuardFailed(facts)
        outputs = (_shaped(output, arrays, facts) for output in self.program.outputs)
        return [array if own else array.copy() for array, own in zip(outputs, self._handed_over, strict=True)]

    def _run_segment(self, table: SegmentTable, arrays: dict[int, Array], facts: Facts, stop: Stop) -> None:
        sized, segment = table.sized(facts), table.segment
        for slot, count in zip(segment.creates, sized.counts, strict=True):
            arrays[slot] = np.empty(count, self.program.slots[slot].dtype)
        passed = tuple([arrays[slot] for slot in segment.reads + segment.creates])
        if not self._pool.started:
            self._pool.start()
        workspace = self._workspaces.take(sized.workspace_bytes)
        try:
            position = 0
            while (position := self._pool.run(sized.address, workspace.address, passed, position)) > 0:
                stop()
        finally:
            self._workspaces.give_back(workspace)
        if position < 0:
            failed, position = divmod(~position, 1 << 32)
            origin, extent = table.launches[position].checks[failed - 1]
            raise InputError(
                f"{origin}: an index is out of range for an axis of size {evaluate(extent, facts)}"
            )


def _run_host_call(call: HostCall, arrays: dict[int, Array], facts: Facts) -> None:
    from stolon.ir.interpreter import run_primitive  # most models never need it
    from stolon.ir.primitives import PRIMITIVES

    operands = [_shaped(operand, arrays, facts) for operand in call.operands]
    results = run_primitive(PRIMITIVES[call.op], operands, call.attrs, call.origin, call.label, facts)
    check(call.guards, facts)
    for slot, result in zip(call.creates, results, strict=False):
        arrays[slot] = np.require(result, requirements=("C", "A"))


def _shaped(operand: Operand, arrays: dict[int, Array], facts: Facts) -> Array:
    return arrays[operand.slot].reshape([evaluate(size, facts) for size in operand.shape])
