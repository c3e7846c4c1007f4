"""What a training step differentiates."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stolon.core.ports import Port, Signature

IGNORED = -100  # a target that the cross-entropies leave out


@dataclass(frozen=True)
class EditedModel:
    """A model's protobuf as the trainer has changed it. Large tensors still lie in the original's files."""

    content: bytes = field(repr=False)
    digest: str


class Objective(NamedTuple):
    """A program for it takes the model's inputs, and then `target`, `entropy`, any `share`, and `parameters`.

    It gives the loss, and then each parameter's gradient. The parameters' ports have the type in which they
    are trained, which may be wider than the model's.

    With a `share`, the batch is part of a larger one. The loss is then the sum of its terms times the share,
    and comes with their number times the share.

    With `normalised`, a last result has the batch's moments: a row each of counts, means and variances, and
    a column for each of the running statistics' elements.
    """

    loss: str | None  # None if the output is the loss, and then there is no target
    output: str
    target: Port | None
    entropy: Port  # seeds the random operators
    parameters: tuple[Port, ...]
    share: Port | None = None
    normalised: tuple[tuple[str, int], ...] = ()  # each BatchNormalization's input, and its statistics' rank
    model: EditedModel | None = None

    @property
    def inputs(self) -> tuple[Port, ...]:
        return (*self.extras, *self.parameters)

    @property
    def extras(self) -> tuple[Port, ...]:
        return tuple(port for port in (self.target, self.entropy, self.share) if port)

    def signature(self, model: Signature) -> Signature:
        loss = Port("the loss", self.parameters[0].dtype, (2,) if self.share else ())
        inputs = (*model.inputs, *self.inputs)
        moments = [Port("the moments", loss.dtype, (3, None))] if self.normalised else []
        return replace(model, inputs=inputs, overridable=(), outputs=(loss, *self.parameters, *moments))
