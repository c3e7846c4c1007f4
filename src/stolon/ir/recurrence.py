"""Builds a `recur` node from a Python function that describes one step."""

from collections.abc import Callable, Mapping, Sequence

from stolon.core.dims import symbol, symbols_in
from stolon.ir import ops
from stolon.ir.graph import Builder, Value


def recur(
    step: Callable[..., Sequence[Value]],
    initial: Sequence[Value],
    sequences: Mapping[str, Value],
    fixed: Mapping[str, Value],
) -> list[Value]:
    """The history of each state, as `[steps + 1, ...]`, with its initial value first.

    `step` takes the states, and by name one element of each sequence and the whole of each fixed value.
    It returns the next states, and may use only primitives that have kernels.
    """
    outer = initial[0].builder
    inner = Builder(outer.assume)
    inner.origin = outer.origin
    states = [inner.input(x.dtype, x.shape) for x in initial]
    named = {name: inner.input(x.dtype, x.shape[1:]) for name, x in sequences.items()}
    named |= {name: inner.input(x.dtype, x.shape) for name, x in fixed.items()}
    body = inner.finish(step(*states, **named))
    names = sorted(symbols_in(*(size for x in body.inputs for size in x.shape)))
    histories = outer.emit(
        "recur",
        *initial,
        *sequences.values(),
        *fixed.values(),
        body=body,
        sequences=len(sequences),
        symbols=tuple((name, symbol(name)) for name in names),
    )
    return [ops.squeeze(history, 0) for history in ops.split(histories, 0, [1] * len(initial))]
