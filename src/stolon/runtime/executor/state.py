"""Runs a program that has state, and leaves each donated output in the memory of its input."""

import math
from collections.abc import Iterable, Mapping, Sequence

from stolon.backends.arrays import AnyArray, assign
from stolon.core.dims import evaluate
from stolon.core.errors import InputError
from stolon.core.guards import Bindings
from stolon.program.program import Donation, Program
from stolon.runtime.executor.direct import Prepared
from stolon.runtime.executor.request import Request


def updating_state(run: Prepared, program: Program, bindings: Bindings) -> Prepared:
    """A run that fails a guard or a check changes no state. Its caller holds off Ctrl-C, and sets no timeout.

    `Request.out` gives each state's memory: on the program's device, and starting with the state's input.
    """
    donations, outputs = program.donations, program.outputs or ()
    copied = [x.output for x in donations if not x.in_place]
    shapes = []  # they are known ahead if any output is written in place
    if len(copied) < len(donations):
        shapes = [(x, tuple(evaluate(size, bindings) for size in outputs[x.output].shape)) for x in donations]

    def places_in(
        out: Mapping[int, AnyArray], shapes: Iterable[tuple[Donation, tuple[int, ...]]]
    ) -> dict[int, AnyArray]:
        places = {}
        for (state, output, _), shape in shapes:
            if (memory := out[output]).shape != shape:
                if (size := math.prod(shape)) > memory.size:
                    raise InputError(
                        f"the state {program.signature.inputs[state].name!r} has room for {memory.size} "
                        f"elements, and grows to {list(shape)}"
                    )
                memory = memory.reshape(-1)[:size].reshape(shape)
            places[output] = memory
        return places

    def update(inputs: Sequence[AnyArray], request: Request) -> list[AnyArray]:
        places = places_in(request.out, shapes)
        out = {**request.out, **places}
        for output in copied:
            del out[output]
        results = run(inputs, request._replace(out=out))
        places = places or places_in(request.out, ((x, results[x.output].shape) for x in donations))
        for output in copied:
            assign(places[output], results[output])
            results[output] = places[output]
        return results

    return update
