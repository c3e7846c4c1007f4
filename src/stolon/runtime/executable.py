"""A program that is ready to run: its code linked, and its weights mapped."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from stolon.backends.cpu.code import Code
from stolon.backends.cpu.segment import SegmentTable
from stolon.backends.cpu.threads import ThreadPool
from stolon.core.dims import evaluate
from stolon.core.dtypes import OBJECT, Array
from stolon.core.errors import InputError
from stolon.core.guards import Facts, Guard, GuardFailed, check, observe_values
from stolon.memory.workspaces import Workspaces
from stolon.program.program import Address, HostCall, Operand, Program, Segment
from stolon.runtime.stopping import Stop

if TYPE_CHECKING:
    from stolon.runtime.variants import Variants


class Executable:
    def __init__(
        self,
        program: Program,
        weights: Sequence[Array],
        pool: ThreadPool,
        workspaces: Workspaces,
        bodies: Mapping[str, "Variants"],
    ) -> None:
        self.bodies = bodies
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
            elif step.op == "bind" and step.label:
                observe_values(facts, step.label, arrays[step.operands[0].slot])
                check(step.guards, facts)
            else:
                self._run_host_call(step, arrays, facts, stop)
                stop()
            for slot in dead:
                del arrays[slot]
        if self.program.outputs is None:
            raise GuardFailed(facts)
        outputs = (_shaped(output, arrays, facts) for output in self.program.outputs)
        if self.program.recipe.body:  # nothing is ever written in place, so only the user needs copies
            return list(outputs)
        return [array if own else array.copy() for array, own in zip(outputs, self._handed_over, strict=True)]

    def _run_segment(self, table: SegmentTable, arrays: dict[int, Array], facts: Facts, stop: Stop) -> None:
        segment = table.segment
        try:
            sized = table.sized(facts)
            for slot, count in zip(segment.creates, sized.counts, strict=True):
                arrays[slot] = np.empty(count, self.program.slots[slot].dtype)
            workspace = self._workspaces.take(sized.workspace_bytes)
        except (MemoryError, OverflowError, ValueError, OSError) as error:
            raise self._too_large(segment, facts) from error
        passed = tuple([arrays[slot] for slot in segment.reads + segment.creates])
        try:
            if not self._pool.started:
                self._pool.start()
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

    def _too_large(self, segment: Segment, facts: Facts) -> InputError:
        slots = self.program.slots
        needed, origin = max(
            (evaluate(slots[x.slot].size, facts) * slots[x.slot].dtype.itemsize, launch.origin)
            for launch in segment.launches
            for x in launch.arguments
            if isinstance(x, Address)
        )
        return InputError(
            f"the run needs more memory than there is: {origin} has a tensor of {needed:,} bytes"
        )

    def _run_host_call(self, call: HostCall, arrays: dict[int, Array], facts: Facts, stop: Stop) -> None:
        from stolon.ir.interpreter import run_primitive  # most models never need it
        from stolon.ir.primitives import PRIMITIVES

        def run_body(name: str, inputs: Sequence[Array]) -> list[Array]:
            stop()
            return self.bodies[name].run(inputs, (), stop)

        operands = [_shaped(operand, arrays, facts) for operand in call.operands]
        results = run_primitive(
            PRIMITIVES[call.op], operands, call.attrs, call.origin, call.label, facts, run_body
        )
        check(call.guards, facts)
        try:
            for slot, result in zip(call.creates, results, strict=False):
                arrays[slot] = np.require(result, requirements=("C", "A"))
        except MemoryError as error:  # a view that repeats elements
            raise InputError(f"{call.origin} needs more memory than there is: {error}") from error


def _shaped(operand: Operand, arrays: dict[int, Array], facts: Facts) -> Array:
    return arrays[operand.slot].reshape([evaluate(size, facts) for size in operand.shape])
