"""RNN, GRU and LSTM. The inputs of all steps are projected in one matmul, and `recur` does the rest."""

from collections.abc import Callable, Sequence
from typing import Any

from stolon.frontend.operators.recurrent_layer import Direction, Layer
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value

LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")


@operator("RNN", since=7)
def rnn(*inputs: Any, **options: Any) -> Sequence[Value]:
    return Layer(1, ("Tanh",), [], *inputs, **options).run(_run_rnn)


def _run_rnn(direction: Direction) -> Sequence[Value]:
    def step(h: Value, *, x: Value, r: Value) -> Sequence[Value]:
        return [direction.activations[0](ops.matmul(h, r) + x)]

    return direction.run(step, direction.projected() + direction.bias, r=direction.r)


@operator("GRU", since=7)
def gru(*inputs: Any, linear_before_reset: int = 0, **options: Any) -> Sequence[Value]:
    layer = Layer(3, ("Sigmoid", "Tanh"), [], *inputs, **options)
    return layer.run(_run_gru_resetting_last if linear_before_reset else _run_gru)


def _run_gru(direction: Direction) -> Sequence[Value]:
    f, g = direction.activations

    def step(h: Value, *, x: Value, r_gates: Value, r_new: Value) -> Sequence[Value]:
        x_gates, x_new = ops.split(x, 1, [r_gates.shape[1], r_new.shape[1]])
        update, reset = _gates(f(ops.matmul(h, r_gates) + x_gates), 2)
        return [(1 - update) * g(ops.matmul(reset * h, r_new) + x_new) + update * h]

    r_gates, r_new = ops.split(direction.r, 1, [2 * direction.layer.hidden, direction.layer.hidden])
    return direction.run(step, direction.projected() + direction.bias, r_gates=r_gates, r_new=r_new)


def _run_gru_resetting_last(direction: Direction) -> Sequence[Value]:
    f, g = direction.activations

    def step(h: Value, *, x: Value, r: Value, bias: Value) -> Sequence[Value]:
        x_update, x_reset, x_new = _gates(x, 3)
        h_update, h_reset, h_new = _gates(ops.matmul(h, r) + bias, 3)
        update, reset = f(x_update + h_update), f(x_reset + h_reset)
        return [(1 - update) * g(reset * h_new + x_new) + update * h]

    projected = direction.projected() + direction.input_bias
    return direction.run(step, projected, r=direction.r, bias=direction.state_bias)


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
    layer = Layer(4, LSTM_ACTIVATIONS, [initial_c], x, w, r, b, lengths, initial_h, **options)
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
        weights["p"] = direction.own(peepholes, "P", 3 * direction.layer.hidden)
    f, g, _ = direction.activations
    squash = direction.unclipped[2]  # as ONNX Runtime has it: only the gates' sums are clipped

    def step(h: Value, cell: Value, *, x: Value, p: Value | None = None, **r: Value) -> Sequence[Value]:
        def gate(index: int, seen: Value) -> Value:
            return f(sums[index] if p is None else sums[index] + _gates(p, 3)[index] * seen)

        sums = _gates(matmul(h, **r) + x, 4)  # input, output, forget, cell
        admitted = gate(0, cell)
        cell = (1 - admitted if coupled else gate(2, cell)) * cell + admitted * g(sums[3])
        return [gate(1, cell) * squash(cell), cell]

    return direction.run(step, projected + direction.bias, **weights)


def _gates(x: Value, count: int) -> list[Value]:
    return ops.split(x, -1, [x.shape[-1] // count] * count)
