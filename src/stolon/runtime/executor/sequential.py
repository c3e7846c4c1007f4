"""The short way through a small run of several steps, whose sizes all follow from those of the inputs.

The scheduler would take longer than the steps do, as it does for a classifier with a label to look up.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stolon.core.dims import evaluate, evaluate_shapes, symbols_within
from stolon.core.dtypes import Array, is_native
from stolon.core.errors import StolonError
from stolon.core.guards import Bindings
from stolon.program.program import HostCall, Operand, Program
from stolon.runtime.executor.actors import Behaviour
from stolon.runtime.executor.request import PLAIN, Prepared, Request
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.segment_actor import SegmentActor

MOST_ELEMENTS = 1 << 16  # between all its steps, since none is freed early and no steps overlap


def is_sequential(program: Program, bindings: Bindings) -> bool:
    calls = program.calls
    if any(call.label or any(symbols_within(tuple(call.attrs.values()))) for call in calls):
        return False
    made, outputs = [slot for step in program.steps for slot in step.creates], program.output_slots
    return (
        bool(calls)
        and len(set(outputs).intersection(made)) == len(outputs)  # none needs a copy
        and all(is_native(x.dtype) or x.dtype.hasobject for x in program.slots)  # so NumPy does no arithmetic
        and sum(evaluate(program.slots[slot].size, bindings) for slot in made) <= MOST_ELEMENTS
    )


class Sequential:
    """For one set of sizes, on the CPU. Whatever is unusual goes to `scheduled`, and so does a failure."""

    def __init__(
        self,
        program: Program,
        steps: Sequence[Behaviour],
        constants: Mapping[int, Array],
        resources: ModelResources,
        bindings: Bindings,
        scheduled: Prepared,
    ) -> None:
        from stolon.ir.primitives import PRIMITIVES  # most models never need it

        def shaped(operands: Sequence[Operand]) -> list[tuple[int, Any]]:
            shapes = evaluate_shapes([x.shape for x in operands], bindings)
            return [(x.slot, shape) for x, shape in zip(operands, shapes, strict=True)]

        self._constants, self._resources, self._bindings = dict(constants), resources, bindings
        self._scheduled, self._outputs = scheduled, shaped(program.outputs or ())
        self._steps: list[tuple[Any, Any, Any]] = []
        for behaviour in steps:
            if isinstance(behaviour, SegmentActor):
                sized = behaviour.sized(bindings)
                counts = zip(behaviour.step.creates, sized.counts, strict=True)
                types = [(slot, count, program.slots[slot].dtype) for slot, count in counts]
                self._steps.append((behaviour, sized, types))
            elif isinstance(call := behaviour.step, HostCall):
                self._steps.append((call, PRIMITIVES[call.op].evaluate, shaped(call.operands)))

    def run(self, inputs: Sequence[Array], request: Request) -> list[Array]:
        if request is not PLAIN or self._resources.shared.host.trace:
            return self._scheduled(inputs, request)
        arrays = self._constants.copy()
        arrays.update(enumerate(inputs))
        try:
            for step, prepared, tensors in self._steps:
                if type(step) is HostCall:
                    operands = [arrays[slot].reshape(shape) for slot, shape in tensors]
                    result = np.asarray(prepared(*operands, **step.attrs), order="C")
                    arrays[step.creates[0]] = result if result.base is None else result.copy()
                else:
                    for slot, count, dtype in tensors:
                        arrays[slot] = np.empty(count, dtype)
                    used = tuple(map(arrays.__getitem__, step.step.reads + step.step.creates))
                    self._resources.memory.launch(step.segment, prepared, used, self._bindings, request)
        except (StolonError, ArithmeticError, LookupError, MemoryError, TypeError, ValueError):
            pass  # the long way says which step failed, and why
        else:
            return [arrays[slot].reshape(shape) for slot, shape in self._outputs]
        return self._scheduled(inputs, request)
