"""What a trainer's program computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from stolon.core.dims import Dim
from stolon.core.dtypes import F64
from stolon.core.ports import Port, Signature

if TYPE_CHECKING:
    from stolon.ir.graph import Value  # a warm start does without it


@dataclass(frozen=True)
class EditedModel:
    """A model's protobuf as the trainer has changed it. Large tensors still lie in the original's files."""

    content: bytes = field(repr=False)
    digest: str


class Mean(NamedTuple):
    """A loss, before its division."""

    total: Value
    terms: Value | Dim
    hits: tuple[Value, Value] | None = None  # a classifier's right answers, and all that were judged
    slopes: Sequence[tuple[Value, Value]] = ()  # if given, the backward pass starts from these gradients


class Loss(Protocol):
    """Its `repr` is part of the cache's key, so it must tell any two computations apart."""

    @property
    def name(self) -> str: ...

    def mean(self, outputs: Sequence[Value], batch: Sequence[Value]) -> Mean: ...


class Objective(NamedTuple):
    """A program for it takes `feeds`, `targets`, `entropy`, any `share`, and `parameters`.

    If it `trains`, it gives the loss, and then each parameter's gradient. The parameters' ports have the type
    in which they are trained, which may be wider than the model's. Otherwise it gives the loss's `Mean` as
    four numbers, or with no loss the model's outputs.

    With a `share`, the batch is part of a larger one. The loss is then the sum of its terms times the share,
    and comes with their number times the share.

    With `normalised`, a last result has the batch's moments: a row each of counts, means and variances, and
    a column for each of the running statistics' elements.
    """

    loss: Loss | None
    outputs: tuple[str, ...]
    feeds: tuple[Port, ...]  # the model's inputs, whose shapes may be narrower than it declares
    targets: tuple[Port, ...]  # what else the loss reads of a batch
    entropy: Port  # seeds the random operators
    parameters: tuple[Port, ...]
    share: Port | None = None
    normalised: tuple[tuple[str, int], ...] = ()  # each BatchNormalization's input, and its statistics' rank
    model: EditedModel | None = None
    trains: bool = True

    @property
    def batch(self) -> tuple[Port, ...]:
        return (*self.feeds, *self.targets)

    @property
    def inputs(self) -> tuple[Port, ...]:
        return (*self.batch, self.entropy, *filter(None, [self.share]), *self.parameters)

    def signature(self, model: Signature) -> Signature:
        outputs = model.outputs if self.loss is None else (Port("the sums", F64, (4,)),)
        if self.trains:
            loss = Port("the loss", self.parameters[0].dtype, (2,) if self.share else ())
            moments = [Port("the moments", loss.dtype, (3, None))] if self.normalised else []
            outputs = (loss, *self.parameters, *moments)
        return replace(model, inputs=self.inputs, overridable=(), outputs=outputs)
