"""The actor of a call into NumPy, which may in turn run the bodies of a branch or a loop."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stolon.backends.arrays import assign, device_of
from stolon.cache.packs import Place
from stolon.core.dims import evaluate, symbols_in, symbols_within
from stolon.core.dtypes import Array, DType
from stolon.core.errors import MemoryLimitError
from stolon.core.guards import Bindings, check, observe_values
from stolon.program.program import CPU, HostCall, Operand, Slot
from stolon.runtime.executor.request import Request
from stolon.runtime.executor.resources import ModelResources

RunBody = Callable[[Sequence[Array], tuple[str, ...], Request], list[Array]]


class HostActor:
    """`weights` tells where the program's weights are stored, by slot."""

    def __init__(
        self,
        step: HostCall,
        slots: Sequence[Slot],
        resources: ModelResources,
        weights: Mapping[int, Place],
        bodies: Mapping[str, RunBody],
    ) -> None:
        self.step, self.name, self._reads = step, str(step.origin), step.reads
        self._resources, self._device, self._bodies = resources, resources.shared.host, bodies
        self._home = self._device if step.device == CPU else resources.devices[step.device]
        self._results = [slots[slot] for slot in step.creates]
        self._weights = {slot: weights[slot] for slot in step.reads if slot in weights}

    def symbols(self) -> set[str]:
        guarded = tuple((guard.left, guard.right) for guard in self.step.guards)
        return set(symbols_within((self.step.operands, tuple(self.step.attrs.values()), guarded)))

    def fire(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> None:
        step, start, memory = self.step, time.perf_counter_ns(), self._resources.memory
        read = arrays
        if self._weights:
            read = {slot: arrays[slot] for slot in self._reads}
            read |= {slot: memory.weight(read[slot], place, request) for slot, place in self._weights.items()}
        if step.op == "bind" and step.label:
            observe_values(bindings, step.label, read[step.operands[0].slot])
            check(step.guards, bindings)
            return
        results = self._call(read, bindings, request)
        try:
            for slot, result in zip(step.creates, results, strict=False):
                arrays[slot] = self._kept(result, request)
        except MemoryError as error:  # a view that repeats elements
            raise MemoryLimitError(f"{step.origin} needs more memory than there is: {error}") from error
        if trace := self._device.trace:
            category = "host" if step.device == CPU else "control"
            trace.span(category, step.origin.name, start, operator=step.origin.op_type)
        request.stop()

    def _kept(self, result: Any, request: Request) -> Any:
        memory = self._resources.memory
        if self._home is self._device:
            return memory.adopt(result, self.name, request)
        if device_of(result) is not self._home:  # as a body's constant is not
            result, source = memory.empty(self._home, result.shape, result.dtype, self.name, request), result
            assign(result, source)
        return result

    def _call(self, read: dict[int, Array], bindings: Bindings, request: Request) -> list[Array]:
        from stolon.ir.primitive import run_primitive  # most models never need it
        from stolon.ir.primitives import PRIMITIVES

        step = self.step
        inner = Request(request.stop, request.priority, on_device=step.device != CPU, grant=request.grant)

        def run_body(name: str, inputs: Sequence[Array]) -> list[Array]:
            self._device.priority_gate.give_way(request.priority, request.stop)
            return self._bodies[name](inputs, (), inner)

        def empty(shape: Sequence[int], dtype: DType) -> Any:
            return memory.empty(self._home, shape, dtype, self.name, request)

        def nbytes() -> int:
            """A body's results are charged as they are made."""
            made = (x for x in self._results if not step.bodies and symbols_in(x.size) <= bindings.keys())
            known = sum(evaluate(x.size, bindings) * x.dtype.itemsize for x in made)
            return known + temporary_bytes(step, operands, bindings)

        memory, operands = self._resources.memory, [shaped(x, read, bindings) for x in step.operands]
        reserved = memory.reserve(nbytes, self.name, request)
        results = run_primitive(
            PRIMITIVES[step.op], operands, step.attrs, step.origin, step.label, bindings, run_body, empty
        )
        del reserved
        check(step.guards, bindings)
        return results


def temporary_bytes(step: HostCall, operands: Sequence[Array], bindings: Bindings) -> int:
    from stolon.ir.primitive import resolved
    from stolon.ir.primitives import PRIMITIVES

    return PRIMITIVES[step.op].temporary_bytes(*operands, **resolved(step.attrs, bindings))


def blank(shape: Sequence[int], dtype: DType) -> Array:
    """Stands for an operand before a run, and takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def first_bindings(step: HostCall, bindings: Bindings) -> Iterator[tuple[str, Bindings]]:
    """Each of its bodies, with the sizes of its inputs at its first call, as far as `bindings` give them."""
    shapes, inputs = [operand.shape for operand in step.operands], []
    if step.op == "if":
        inputs = [shapes[1:][: step.attrs["split"]], shapes[1:][step.attrs["split"] :]]
    elif step.op == "loop":
        inputs = [[*((1,) * rank for rank in step.attrs["ranks"]), *shapes[2:]]]
    elif step.op == "scan":
        scanned = range(step.attrs["carried"], step.attrs["carried"] + step.attrs["scanned"])
        inputs = [[shape[1:] if index in scanned else shape for index, shape in enumerate(shapes)]]
    for name, body in zip(step.bodies, inputs, strict=True):
        sizes = {f"in{i}.{axis}": size for i, shape in enumerate(body) for axis, size in enumerate(shape)}
        yield name, {x: evaluate(n, bindings) for x, n in sizes.items() if symbols_in(n) <= bindings.keys()}


def shaped(operand: Operand, arrays: dict[int, Array], bindings: Bindings) -> Array:
    return arrays[operand.slot].reshape([evaluate(size, bindings) for size in operand.shape])
