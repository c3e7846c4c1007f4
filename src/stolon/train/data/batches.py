"""From a user's batch to the objective that suits it, and that objective's arrays."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stolon.core.dims import symbol
from stolon.core.dtypes import F32, F64, I64, Array
from stolon.core.errors import InputError, ModelError
from stolon.core.memo import cached_property
from stolon.core.ports import Port
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile
from stolon.ir.primitive import Mismatch, Type
from stolon.program.objective import Loss, Objective
from stolon.runtime.calls.feeds import Feeder
from stolon.train.checks import as_array
from stolon.train.data.decoders import DecoderFeeds
from stolon.train.losses.calls import computed_type
from stolon.train.losses.named import IGNORED, BuiltinLoss, CrossEntropy, MeanSquaredError, OnOutput
from stolon.train.losses.tracing import trace
from stolon.train.problem import Problem

ENTROPY = Port("the seed and the step", I64, (2,))
SHARE = "the share of the joined batch"

Batch = Mapping[str, Any]


class BatchForm:
    """What all batches with the same names and types share. Each has a program of its own."""

    def __init__(self, problem: Problem, objective: Objective) -> None:
        self._problem, self.objective = problem, objective
        self.feeder = Feeder(replace(problem.signature, inputs=objective.batch, overridable=()))

    @cached_property
    def in_inference(self) -> "BatchForm":
        """It takes the running statistics after the weights."""
        problem = self._problem
        statistics = (Port(name, problem.dtype, shape) for name, shape in problem.statistics.items())
        objective = self.objective._replace(
            parameters=(*problem.parameters, *statistics),
            share=None,
            normalised=(),
            model=problem.inference_model,
            trains=False,
        )
        return BatchForm(problem, objective)


class FedBatch(NamedTuple):
    form: BatchForm
    arrays: Sequence[Array]


class BatchReader:
    def __init__(self, problem: Problem, decoder: DecoderFeeds | None, is_part: bool) -> None:
        """With `is_part`, each batch is one rank's part of a larger one."""
        self._problem, self._decoder = problem, decoder
        self._share = Port(SHARE, problem.dtype, ()) if is_part else None
        self._feeds = decoder.ports if decoder else problem.signature.inputs
        self._forms: dict[Hashable, BatchForm] = {}
        self._traced: list[tuple[frozenset[str], BatchForm]] = []  # with the keys that the loss could see
        self.usual = None if callable(problem.loss) else self._builtin_form(is_soft=False)

    @property
    def inputs(self) -> list[Port]:
        """A function's own are known once it has been traced."""
        form = self._first_form()
        ports = form.objective.batch if form else self._feeds
        return [x for x in ports if not (self._decoder and self._decoder.supplies(x))]

    def read(self, batch: Batch) -> FedBatch:
        """The model's inputs and the loss's, checked and dense."""
        problem = self._problem
        if not isinstance(batch, Mapping):
            raise InputError(f"feeds are a dict from input names to arrays, not {type(batch).__name__}")
        if self._decoder:
            is_by_token = isinstance(problem.loss, CrossEntropy)
            batch = self._decoder.completed(batch, problem.target if is_by_token else None)
        if (form := self.usual) is None:
            form = self._function_form(batch)
            targets = {
                x.name: as_array(x.name, batch[x.name]).astype(x.dtype) for x in form.objective.targets
            }
            batch = {x.name: batch[x.name] for x in self._feeds if x.name in batch} | targets
        elif form.objective.targets and (given := batch.get(problem.target)) is not None:
            target = as_array(problem.target, given)
            form = self._builtin_form(is_soft=True) if self._holds_probabilities(target) else form
            batch = {**batch, problem.target: _as_target(form.objective.targets[0], target)}
        return FedBatch(form, form.feeder.next_inputs(batch)[0])

    def read_feeds(self, feeds: Batch) -> FedBatch:
        """For the model's outputs. A decoder's cache may be fed, or left out."""
        problem, decoder = self._problem, self._decoder
        if decoder and isinstance(feeds, Mapping) and not decoder.has_cache(feeds):
            feeds, ports = decoder.without_labels(decoder.completed(feeds)), self._feeds
        else:
            ports = problem.signature.inputs
        if ports not in self._forms:
            outputs = tuple(port.name for port in problem.signature.outputs)
            self._forms[ports] = self._form(None, outputs, (), ports).in_inference
        return FedBatch(self._forms[ports], self._forms[ports].feeder.next_inputs(feeds)[0])

    def stand_ins(self, shapes: Mapping[str, Sequence[int]]) -> FedBatch:
        """Until a function has seen a batch, its own arrays are taken to be floats."""
        if (form := self._first_form()) is None:
            known = {port.name: shapes[port.name] for port in self._feeds if port.name in shapes}
            feeder = Feeder(replace(self._problem.signature, inputs=self._feeds, overridable=()))
            batch = {name: np.broadcast_to(np.float32(), shape) for name, shape in shapes.items()}
            batch |= zip((port.name for port in self._feeds), feeder.stand_ins(known)[0], strict=True)
            form = self._function_form(batch)
        arrays = form.feeder.stand_ins(shapes)[0]
        if self.usual and form.objective.targets and self._decoder and self._problem.target not in shapes:
            ids = next(x for port, x in zip(self._feeds, arrays, strict=False) if port.name == "input_ids")
            arrays[-1] = np.broadcast_to(arrays[-1].flat[:1], ids.shape)
        return FedBatch(form, arrays)

    def count(self, batch: FedBatch) -> int:
        """The terms of the loss's mean. For a loss that is not built in, the batch's rows stand in."""
        loss = self._problem.loss
        if not isinstance(loss, BuiltinLoss):
            pairs = [
                (port, x) for port, x in zip(batch.form.objective.batch, batch.arrays, strict=True) if x.shape
            ]
            free = [x for port, x in pairs if not isinstance((port.shape or [None])[0], int)]
            return next((x.shape[0] for x in (*free, *(x for _, x in pairs))), 1)
        if batch.form is not self.usual:
            return int(np.prod(batch.arrays[-1].shape[:-1]))
        target = np.asarray(batch.arrays[-1])
        return target.size if isinstance(loss, MeanSquaredError) else int(np.count_nonzero(target != IGNORED))

    def multiple(self, batch: FedBatch) -> int:
        """What each of its terms weighs beside other batches'. A loss of a fixed size goes by rows."""
        loss, sizes = self._problem.loss, self._problem.outputs[0].shape
        is_fixed = loss is None and sizes is not None and all(isinstance(n, int) for n in sizes)
        return self.count(batch) if is_fixed or callable(loss) else 1

    def _first_form(self) -> BatchForm | None:
        return self.usual or next((form for _, form in self._traced), None)

    def _form(
        self, loss: Loss | None, outputs: tuple[str, ...], targets: tuple[Port, ...], feeds: tuple[Port, ...]
    ) -> BatchForm:
        problem = self._problem
        normalised = tuple((norm.x, len(problem.statistics[norm.mean])) for norm in problem.norms)
        details = problem.parameters, self._share, normalised, problem.training_model
        return BatchForm(problem, Objective(loss, outputs, feeds, targets, ENTROPY, *details))

    def _builtin_form(self, is_soft: bool) -> BatchForm:
        """A target's sizes are left free, so that the loss reports a mismatch in its own words."""
        if is_soft not in self._forms:
            loss, (output,) = self._problem.loss, self._problem.outputs
            assert not callable(loss)
            free = None if output.shape is None else (None,) * len(output.shape)
            target = Port(self._problem.target, F64 if output.dtype == F64 else F32, free)
            if isinstance(loss, CrossEntropy) and not is_soft:
                target = Port(target.name, I64, free and free[:-1])
            targets = (target,) if loss else ()
            self._forms[is_soft] = self._form(
                OnOutput(loss, output.name), (output.name,), targets, self._feeds
            )
        return self._forms[is_soft]

    def _holds_probabilities(self, target: Array) -> bool:
        shape = self._problem.outputs[0].shape
        is_by_class = bool(shape) and target.ndim == len(shape or ()) and target.shape[-1] != 1
        return isinstance(self._problem.loss, CrossEntropy) and is_by_class

    def _function_form(self, batch: Batch) -> BatchForm:
        """The function is traced again only for other keys, or for arrays of another kind."""
        problem, keys = self._problem, frozenset(name for name, x in batch.items() if x is not None)

        def port_of(name: str) -> Port:
            """A later axis of size 1 is one that the loss may squeeze."""
            array = as_array(name, batch[name])
            try:
                dtype = computed_type(array.dtype, problem.dtype)
            except Mismatch as error:
                raise InputError(f"the batch's {name!r}: {error}") from error
            return Port(name, dtype, tuple(1 if i and n == 1 else None for i, n in enumerate(array.shape)))

        for seen, form in self._traced:
            if seen == keys and all(port == port_of(port.name) for port in form.objective.targets):
                return form
        assert callable(problem.loss)
        feeds = {port.name: port for port in self._feeds}
        Feeder(replace(problem.signature, inputs=self._feeds)).check(
            {x: batch[x] for x in keys & feeds.keys()}
        )

        def type_of(name: str) -> Type:
            port = feeds.get(name)
            return _symbolic(port if port and port.shape is not None else port_of(name))

        arrays = {name: partial(type_of, name) for name in batch if name in keys}
        loss = trace(problem.loss, self._output_types(batch), arrays, problem.dtype, list(feeds))
        if set(trained := [port.name for port in problem.outputs]).isdisjoint(loss.outputs):
            raise InputError(
                f"the loss reads {list(loss.outputs)}, but the weights behind {trained} are trained"
            )
        targets = tuple(map(port_of, loss.batch[len(feeds) :]))
        self._traced.append((keys, self._form(loss, loss.outputs, targets, self._feeds)))
        return self._traced[-1][1]

    def _output_types(self, batch: Batch) -> dict[str, Callable[[], Type]]:
        """As lowering finds them, since exporters often declare a size as free that is not."""
        problem = self._problem
        ports = [port for port in problem.signature.outputs if not port.is_boxed]
        objective = self._form(None, tuple(port.name for port in ports), (), self._feeds).objective
        ranks = {f"in{i}.rank": np.ndim(batch[x.name]) for i, x in enumerate(self._feeds) if x.shape is None}
        file = ModelFile(problem.source, edited=objective.model)
        found = lower(file, objective.feeds, ranks, objective=objective).outputs
        types = [Type(x.dtype, x.shape) for x in found or ()]

        def type_of(position: int) -> Type:
            if not types and ports[position].shape is None:
                raise ModelError(
                    f"a loss function needs the rank of {ports[position].name!r}: declare its shape"
                )
            return types[position] if types else _symbolic(ports[position])

        return {port.name: partial(type_of, position) for position, port in enumerate(ports)}


def _symbolic(port: Port) -> Type:
    sizes = enumerate(port.shape or ())
    return Type(port.dtype, tuple(n if isinstance(n, int) else symbol(f"{port.name}.{i}") for i, n in sizes))


def _as_target(port: Port, target: Array) -> Array:
    """Labels come in every type, and with or without a last axis of 1."""
    if target.dtype != port.dtype and target.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            converted = target.astype(port.dtype)
        if port.dtype == I64 and not np.array_equal(converted, target):
            raise InputError(f"{port.name!r} must hold the numbers of classes, but has fractions")
        target = converted
    if port.shape is not None and target.ndim == len(port.shape) - 1:
        return target[..., None]
    if port.shape is not None and target.shape[len(port.shape) :] == (1,):
        return target[..., 0]
    return target
