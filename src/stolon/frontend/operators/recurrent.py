"""RNN, GRU and LSTM. The inputs of all steps are projected in one matmul, and `recur` does the rest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stolon.frontend.operators.recurrent_layer import Activation, Direction, Layer
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value

LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")


@operator("RNN", since=7)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    **options: Any,
) -> Sequence[Value]:
    layer = Layer(x, w, r, b, lengths, [initial_h], 1, ("Tanh",), **options)
    return layer.run(_run_rnn)


def _run_rnn(direction: Direction) -> Sequence[Value]:
    def step(h: Value, *, x: Value, r: Value) -> Sequence[Value]:
        return [direction.activations[0](ops.matmul(h, r) + x)]

    return direction.run(step, direction.projected() + direction.bias, r=direction.r)


@operator("GRU", since=7)
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> Sequence[Value]:
    layer = Layer(x, w, r, b, lengths, [initial_h], 3, ("Sigmoid", "Tanh"), **options)

    def run(direction: Direction) -> Sequence[Value]:
        f, g = direction.activations
        if linear_before_reset:
            step = partial(_gru_step_resetting_last, f, g)
            return direction.run(
                step, direction.projected() + direction.input_bias, r=direction.r, bias=direction.state_bias
            )
        r_gates, r_new = ops.split(direction.r, 1, [2 * layer.hidden, layer.hidden])
        step = partial(_gru_step, f, g)
        return direction.run(step, direction.projected() + direction.bias, r_gates=r_gates, r_new=r_new)

    return layer.run(run)


def _gru_step(
    f: Activation, g: Activation, h: Value, *, x: Value, r_gates: Value, r_new: Value
) -> Sequence[Value]:
    x_gates, x_new = ops.split(x, 1, [r_gates.shape[1], r_new.shape[1]])
    update, reset = _gates(f(ops.matmul(h, r_gates) + x_gates), 2)
    return [(1 - update) * g(ops.matmul(reset * h, r_new) + x_new) + update * h]


def _gru_step_resetting_last(
    f: Activation, g: Activation, h: Value, *, x: Value, r: Value, bias: Value
) -> Sequence[Value]:
    (x_update, x_reset, x_new), (h_update, h_reset, h_new) = _gates(x, 3), _gates(ops.matmul(h, r) + bias, 3)
    update, reset = f(x_update + h_update), f(x_reset + h_reset)
    return [(1 - update) * g(reset * h_new + x_new) + update * h]


@operator("LSTM", since=7)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> Sequence[Value]:
    layer = Layer(x, w, r, b, lengths, [initial_h, initial_c], 4, LSTM_ACTIVATIONS, **options)
    return layer.run(
        lambda direction: run_lstm(
            direction, direction.projected(), peepholes, bool(input_forget), ops.matmul, b=direction.r
        )
    )


def run_lstm(
    direction: Direction,
    projected: Value,
    peepholes: Value | None,
    coupled: bool,
    matmul: Callable[..., Value],
    /,
    **weights: Value,
) -> Sequence[Value]:
    """`projected` is the inputs' share of the gates, and `matmul(h, **weights)` is a state's."""
    if peepholes is not None:
        weights["peepholes"] = direction.own(peepholes, "P", 3 * direction.layer.hidden)
    f, g, _ = direction.activations
    # The cell is not clipped, as ONNX Runtime has it: only the gates' sums are.
    step = partial(_lstm_step, f, g, direction.unclipped[2], matmul, coupled=coupled)
    return direction.run(step, projected + direction.bias, **weights)


def _lstm_step(
    f: Activation,
    g: Activation,
    squash: Activation,
    matmul: Callable[..., Value],
    h: Value,
    cell: Value,
    *,
    x: Value,
    peepholes: Value | None = None,
    coupled: bool,
    **weights: Value,
) -> Sequence[Value]:
    def gate(index: int, seen: Value) -> Value:
        return f(sums[index] if peepholes is None else sums[index] + _gates(peepholes, 3)[index] * seen)

    sums = _gates(matmul(h, **weights) + x, 4)  # input, output, forget, cell
    admitted = gate(0, cell)
    cell = (1 - admitted if coupled else gate(2, cell)) * cell + admitted * g(sums[3])
    return [gate(1, cell) * squash(cell), cell]


def _gates(x: Value, count: int) -> list[Value]:
    return ops.split(x, -1, [x.shape[-1] // count] * count)
