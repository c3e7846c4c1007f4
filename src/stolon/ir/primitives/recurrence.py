"""A counted loop whose states keep their type."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from stolon.core.dims import Dim
from stolon.core.dtypes import Array
from stolon.ir.primitive import Kind, Primitive, Type, Typed, expect


class _Body(Protocol):
    """What a recurrence reads of a `Graph`."""

    @property
    def inputs(self) -> Sequence[Typed]: ...
    @property
    def outputs(self) -> Sequence[Typed] | None: ...
    def evaluate(self, inputs: Sequence[Array], bindings: dict[str, int]) -> tuple[Array, ...]: ...


def _infer_recur(*operands: Typed, body: _Body, sequences: int, symbols: tuple[tuple[str, Dim], ...]) -> Type:
    assert body.outputs is not None
    types, states = [Type(x.dtype, x.shape) for x in operands], len(body.outputs)
    expect(states > 0 and sequences > 0, "a recurrence needs a state and a sequence")
    steps = types[states].shape[0]
    for index in range(states, states + sequences):
        expect(types[index].shape[0] == steps, "the sequences differ in length")
        types[index] = Type(types[index].dtype, types[index].shape[1:])
    expect(types == [(x.dtype, x.shape) for x in body.inputs], "the operands do not fit the body")
    results = [Type(x.dtype, x.shape) for x in body.outputs]
    expect(len({*types[:states], *results}) == 1, "the states must have one type, and keep it")
    return Type(types[0].dtype, (states, steps + 1, *types[0].shape))


def _recur(*operands: Array, body: _Body, sequences: int, symbols: tuple[tuple[str, int], ...]) -> Array:
    count = len(body.outputs or ())
    history, stepped, fixed = [operands[:count]], operands[count:][:sequences], operands[count + sequences :]
    for elements in zip(*stepped, strict=True):
        history.append(body.evaluate([*history[-1], *elements, *fixed], dict(symbols)))
    return np.array(history).swapaxes(0, 1)


PRIMITIVES = (
    # The operands are the initial states, then `sequences` tensors to step through along their first axis,
    # then whatever else `body` needs. The body takes them in that order, and returns the next states. The
    # result is [states, steps + 1, ...]: each state before the first step, and after every one.
    # `symbols` pairs the name of each symbol in the body with itself, so that a run supplies its value.
    Primitive("recur", Kind.KERNEL, _infer_recur, _recur),
)
