"""The com.microsoft LSTM whose weights are bytes. It quantises its input, and its state at each step."""

from collections.abc import Sequence
from typing import Any

from stolon.core.dtypes import F32, I32
from stolon.frontend.operators.integer_contractions import dynamic_quantize_matmul
from stolon.frontend.operators.quantization import dequantize, quantize_dynamically
from stolon.frontend.operators.recurrent import LSTM_ACTIVATIONS, run_lstm
from stolon.frontend.operators.recurrent_layer import Direction, Layer
from stolon.frontend.registry import operator
from stolon.ir import ops, quantized
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("DynamicQuantizeLSTM", domain="com.microsoft")
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    input_forget: int = 0,
    **options: Any,
) -> Sequence[Value]:
    inputs, states = _by_column(w, w_scale, w_zero), _by_column(r, r_scale, r_zero)
    # The layer takes its sizes from the float weights that these stand for, which are never computed.
    w, r = (ops.move_axis(dequantize(*parts), 1, 2) for parts in (inputs, states))
    layer = Layer(4, LSTM_ACTIVATIONS, [initial_c], x, w, r, b, lengths, initial_h, **options)

    def run(direction: Direction) -> Sequence[Value]:
        w_parts, (r, scale, zero) = (
            [ops.select(part, 0, direction.index) for part in parts] for parts in (inputs, states)
        )
        projected = dynamic_quantize_matmul(layer.x, *w_parts)
        # A step sees its operands as variables, so what follows from the weights alone is worked out here.
        fixed = {"r": r, "scale": scale, "totals": ops.reduce(quantized.centred(r, zero), "add", [0])}
        if not quantized.is_zero(zero):
            fixed["zero"] = zero
        return run_lstm(direction, projected, peepholes, bool(input_forget), _state_matmul, **fixed)

    return layer.run(run)


def _by_column(weights: Value, *parameters: Value) -> list[Value]:
    """The weights, and their scale and zero point for each direction, or for each of its columns."""
    expect(weights.rank == 3, f"the weights must have rank 3, got {weights}")
    expect(all(x.rank in (1, 2) for x in parameters), "a scale or a zero point must have rank 1 or 2")
    shapes = [(weights.shape[0], 1, weights.shape[2] if x.rank == 2 else 1) for x in parameters]
    return [weights, *map(ops.reshape, parameters, shapes)]


def _state_matmul(h: Value, *, r: Value, scale: Value, totals: Value, zero: Value | None = None) -> Value:
    levels, h_scale, h_zero = quantize_dynamically(h)
    nought = h.builder.constant(0, r.dtype)
    y = quantized.matmul(levels, nought, r, zero or nought) - ops.cast(h_zero, I32) * totals
    return ops.cast(y, F32) * (h_scale * scale)
