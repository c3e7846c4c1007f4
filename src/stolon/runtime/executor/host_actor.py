"""The actor of a call into NumPy, which may in turn run the bodies of a branch or a loop."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from stolon.cache.packs import Place
from stolon.core.dims import evaluate, symbols_in, symbols_within
from stolon.core.dtypes import Array
from stolon.core.errors import MemoryLimitError
from stolon.core.guards import Bindings, check, observe_values
from stolon.program.program import HostCall, Operand
from stolon.runtime.executor.request import Request
from stolon.runtime.executor.resources import ModelResources

RunBody = Callable[[Sequence[Array], tuple[str, ...], Request], list[Array]]


class HostActor:
    """`weights` tells where the program's weights are stored, by slot."""

    def __init__(
        self,
        step: HostCall,
        resources: ModelResources,
        weights: Mapping[int, Place],
        bodies: Mapping[str, RunBody],
    ) -> None:
        self.step, self.name, self._reads = step, str(step.origin), step.reads
        self._resources, self._device, self._bodies = resources, resources.shared.host, bodies
        self._weights = {slot: weights[slot] for slot in step.reads if slot in weights}

    def symbols(self) -> set[str]:
        guarded = tuple((guard.left, guard.right) for guard in self.step.guards)
        return set(symbols_within((self.step.operands, tuple(self.step.attrs.values()), guarded)))

    def fire(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> None:
        step, start, memory = self.step, time.monotonic_ns(), self._resources.memory
        read = arrays
        if self._weights:
            read = {slot: arrays[slot] for slot in self._reads}
            read |= {slot: memory.weight(read[slot], place, request) for slot, place in self._weights.items()}
        if step.op == "bind" and step.label:
            observe_values(bindings, step.label, read[step.operands[0].slot])
            check(step.guards, bindings)
            return
        for slot, result in zip(step.creates, self._call(read, bindings, request), strict=False):
            arrays[slot] = memory.adopt(result, self.name, request)
        if trace := self._device.trace:
            trace.span("host", step.origin.name, start, operator=step.origin.op_type)
        request.stop()

    def _call(self, read: dict[int, Array], bindings: Bindings, request: Request) -> list[Array]:
        from stolon.ir.primitive import run_primitive  # most models never need it
        from stolon.ir.primitives import PRIMITIVES

        step, inner = self.step, Request(request.stop, request.priority, grant=request.grant)

        def run_body(name: str, inputs: Sequence[Array]) -> list[Array]:
            self._device.priority_gate.give_way(request.priority, request.stop)
            return self._bodies[name](inputs, (), inner)

        operands = [shaped(operand, read, bindings) for operand in step.operands]
        results = run_primitive(
            PRIMITIVES[step.op], operands, step.attrs, step.origin, step.label, bindings, run_body
        )
        check(step.guards, bindings)
        try:
            return [np.require(result, requirements=("C", "A")) for result in results[: len(step.creates)]]
        except MemoryError as error:  # a view that repeats elements
            raise MemoryLimitError(f"{step.origin} needs more memory than there is: {error}") from error


def first_bindings(step: HostCall, bindings: Bindings) -> list[Bindings]:
    """The sizes of each body's inputs at its first call, as far as `bindings` give them."""
    shapes = [operand.shape for operand in step.operands]
    if step.op == "if":
        inputs = [shapes[1:][: step.attrs["split"]], shapes[1:][step.attrs["split"] :]]
    elif step.op == "loop":
        inputs = [[*((1,) * rank for rank in step.attrs["ranks"]), *shapes[2:]]]
    else:
        scanned = range(step.attrs["carried"], step.attrs["carried"] + step.attrs["scanned"])
        inputs = [[shape[1:] if index in scanned else shape for index, shape in enumerate(shapes)]]
    return [
        {
            f"in{index}.{axis}": evaluate(size, bindings)
            for index, shape in enumerate(body)
            for axis, size in enumerate(shape)
            if symbols_in(size) <= bindings.keys()
        }
        for body in inputs
    ]


def shaped(operand: Operand, arrays: dict[int, Array], bindings: Bindings) -> Array:
    return arrays[operand.slot].reshape([evaluate(size, bindings) for size in operand.shape])
