"""What RNN, GRU and LSTM share: directions, layouts, sequence lengths and the choice of activations."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from stolon.core.dims import Dim
from stolon.core.dtypes import I64, is_float, is_native
from stolon.frontend.operators import activations as formulas
from stolon.frontend.operators import retired
from stolon.frontend.registry import checked
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect, same_dtype
from stolon.ir.recurrence import recur

Activation = Callable[[Value], Value]
Step = Callable[..., Sequence[Value]]

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each formula, with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, float]]] = {
    "relu": (formulas.relu, {}),
    "tanh": (partial(ops.apply, "tanh"), {}),
    "sigmoid": (partial(ops.apply, "sigmoid"), {}),
    "affine": (retired.affine, {"alpha": 1, "beta": 0}),
    "leakyrelu": (formulas.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (formulas.thresholded_relu, {"alpha": 1}),
    "scaledtanh": (retired.scaled_tanh, {"alpha": 1, "beta": 1}),
    "hardsigmoid": (formulas.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (formulas.elu, {"alpha": 1}),
    "softsign": (formulas.softsign, {}),
    "softplus": (formulas.softplus, {}),
}


class Layer:
    """A node's operands and attributes. Half floats are worked in float32, and rounded once at the end."""

    @checked
    def __init__(
        self,
        gates: int,
        usual_activations: tuple[str, ...],
        further_states: Sequence[Value | None],
        x: Value,
        w: Value,
        r: Value,
        b: Value | None = None,
        lengths: Value | None = None,
        initial_h: Value | None = None,
        *,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
    ) -> None:
        expect(direction in _REVERSED, f"the direction cannot be {direction!r}")
        expect(x.rank == r.rank == 3, f"X and R must have rank 3, but are {x} and {r}")
        dtype = same_dtype(*filter(None, (x, w, r, b, initial_h, *further_states)))
        expect(is_float(dtype) and is_native(dtype), f"needs floats of 16 bits or more, got {x}")
        expect(clip is None or clip >= 0, "clip cannot be negative")
        self.dtype, self.batch_first, self.clip = dtype, bool(layout), clip
        self.reversed, self.hidden = _REVERSED[direction], hidden_size or r.shape[2]
        self.x, self.w, self.r, self.b, self.gates = self._swapped(ops.widen(x)), w, r, b, gates
        self.initial = [state and self._swapped(state) for state in (initial_h, *further_states)]
        self.lengths = lengths and _checked_lengths(lengths, *self.x.shape[:2])

        each, names = len(usual_activations), activations or usual_activations * len(self.reversed)
        # RNN's declared default has two entries, whatever the direction.
        expect(len(names) in (each * len(self.reversed), 2 * each), f"needs {each} activations a direction")
        functions = list(_activations(names, activation_alpha, activation_beta))
        self.activations = [functions[start : start + each] for start in range(0, len(functions), each)]

    def run(self, run_direction: Callable[["Direction"], Sequence[Value]]) -> list[Value]:
        """Y, and each last state. `run_direction` gives the same for one direction."""
        results = [run_direction(Direction(self, index)) for index in range(len(self.reversed))]
        ys, *states = ([ops.cast(x, self.dtype) for x in same] for same in zip(*results, strict=True))
        y = ops.stack([self._swapped(y) for y in ys], 2 if self.batch_first else 1)
        return [y, *(ops.stack(parts, 1 if self.batch_first else 0) for parts in states)]

    def _swapped(self, x: Value) -> Value:
        return ops.move_axis(x, 0, 1) if self.batch_first else x


class Direction:
    """One pass over the sequence, with its share of the layer's weights."""

    def __init__(self, layer: Layer, index: int) -> None:
        self.layer, self.index = layer, index
        x, width = layer.x, layer.gates * layer.hidden
        self.w = ops.transpose(self.own(layer.w, "W", width, x.shape[2]), [1, 0])
        self.r = ops.transpose(self.own(layer.r, "R", width, layer.hidden), [1, 0])
        self.input_bias, self.state_bias = ops.split(self.own(layer.b, "B", 2 * width), 0, [width, width])
        self.bias = self.input_bias + self.state_bias
        self.unclipped = layer.activations[index]
        self.activations = [partial(_clipped, function, layer.clip) for function in self.unclipped]

    def own(self, operand: Value | None, name: str, *shape: Dim) -> Value:
        """This direction's part of an operand. One that is left out is zero."""
        if operand is None:
            return ops.full(self.layer.x.builder, shape, 0, self.layer.x.dtype)
        whole = ops.with_shape(operand, (len(self.layer.reversed), *shape), f"{name} has the wrong shape")
        return ops.widen(ops.select(whole, 0, self.index))

    def projected(self) -> Value:
        return ops.matmul(self.layer.x, self.w)

    def run(self, step: Step, projected: Value, /, **fixed: Value) -> list[Value]:
        """Y and the last states. `step` takes the states, a row of `projected` as `x`, and `fixed`."""
        layer, (steps, batch, _) = self.layer, self.layer.x.shape
        initial = [self.own(state, "an initial state", batch, layer.hidden) for state in layer.initial]
        sequences = {"x": projected}
        if layer.lengths is not None:
            sequences["live"] = ops.iota(projected.builder, steps, 0, 3) < layer.lengths
            step = partial(_holding_at_padding, step)
        histories = recur(step, initial, {name: self._in_order(x) for name, x in sequences.items()}, fixed)
        y = self._in_order(ops.narrow(histories[0], 0, 1, steps))
        last = [ops.select(history, 0, steps) for history in histories]
        if layer.lengths is None:
            return [y, *last]
        # An empty row's last states are zero, as ONNX Runtime has them.
        return [ops.where(sequences["live"], y, 0), *(ops.where(layer.lengths > 0, x, 0) for x in last)]

    def _in_order(self, x: Value) -> Value:
        return ops.flip(x, 0) if self.layer.reversed[self.index] else x


def _holding_at_padding(step: Step, *states: Value, live: Value, **others: Any) -> Sequence[Value]:
    return [ops.where(live, new, old) for new, old in zip(step(*states, **others), states, strict=True)]


def _checked_lengths(lengths: Value, steps: Dim, batch: Dim) -> Value:
    """As a column. They pass through a gather, which reports any that is negative or too long."""
    lengths = ops.with_shape(ops.cast(lengths, I64), [batch], "each row needs a length")
    allowed = ops.iota(lengths.builder, steps + 1)
    return ops.unsqueeze(ops.gather(allowed, ops.where(lengths < 0, steps + 1, lengths)), 1)


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    """Each function that takes an alpha or a beta takes the next one."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        expect(name.lower() in _ACTIVATIONS, f"there is no activation {name!r}")
        formula, defaults = _ACTIVATIONS[name.lower()]
        yield partial(formula, **{key: next(given[key], default) for key, default in defaults.items()})


def _clipped(activation: Activation, limit: float | None, x: Value) -> Value:
    return activation(x if limit is None else ops.clip(x, -limit, limit))
