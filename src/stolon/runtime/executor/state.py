"""Runs a program that has state, and leaves each donated output in the memory of its input."""

import math
from collections.abc import Sequence

from stolon.backends.arrays import AnyArray, assign
from stolon.core.dims import evaluate_shapes
from stolon.core.errors import InputError
from stolon.core.guards import Bindings
from stolon.program.program import Program
from stolon.runtime.executor.request import Prepared, Request


def updating_state(run: Prepared, program: Program, bindings: Bindings) -> Prepared:
    """A run that fails a guard or a check changes no state. Its caller holds off Ctrl-C, and sets no timeout.

    `Request.out` gives each state's memory: on the program's device, and starting with the state's input.
    """
    donations, outputs = program.donations, program.outputs or ()
    copied = [x.output for x in donations if not x.in_place]
    shapes = []  # they are known ahead if any output is written in place
    if len(copied) < len(donations):
        shapes = evaluate_shapes([outputs[x.output].shape for x in donations], bindings)

    def start_of(memory: AnyArray, shape: tuple[int, ...], state: int) -> AnyArray:
        if (size := math.prod(shape)) > memory.size:
            name = program.signature.inputs[state].name
            raise InputError(
                f"the state {name!r} has room for {memory.size} elements, and grows to {list(shape)}"
            )
        return memory.reshape(-1)[:size].reshape(shape)

    def update(inputs: Sequence[AnyArray], request: Request) -> list[AnyArray]:
        memory = request.out
        if not copied and [memory[x.output].shape for x in donations] == shapes:
            return run(inputs, request)  # what follows would show in a small training step
        places = {
            x.output: start_of(memory[x.output], y, x.input) for x, y in zip(donations, shapes, strict=False)
        }
        out = {position: array for position, array in {**memory, **places}.items() if position not in copied}
        results = run(inputs, request._replace(out=out))
        places = places or {
            x.output: start_of(memory[x.output], results[x.output].shape, x.input) for x in donations
        }
        for output in copied:
            assign(places[output], results[output])
            results[output] = places[output]
        return results

    return update
