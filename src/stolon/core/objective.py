"""What a training step differentiates."""

from dataclasses import replace
from typing import NamedTuple

from stolon.core.ports import Port, Signature

LOSSES = ("cross_entropy", "binary_cross_entropy", "mse")
IGNORED = -100  # a target that the cross-entropies leave out


class Objective(NamedTuple):
    """A program for it takes the model's inputs, and then `target`, `entropy` and `parameters`.

    It gives the loss, and then each parameter's gradient. The parameters' ports have the type in which they
    are trained, which may be wider than the model's.
    """

    loss: str | None  # None if the output is the loss, and then there is no target
    output: str
    target: Port | None
    entropy: Port  # seeds the random operators
    parameters: tuple[Port, ...]

    @property
    def inputs(self) -> tuple[Port, ...]:
        return (*([self.target] if self.target else ()), self.entropy, *self.parameters)

    def signature(self, model: Signature) -> Signature:
        loss = Port("the loss", self.parameters[0].dtype, ())
        inputs = (*model.inputs, *self.inputs)
        return replace(model, inputs=inputs, overridable=(), outputs=(loss, *self.parameters))
