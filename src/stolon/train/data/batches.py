"""From a user's batch to the objective that suits it, and that objective's arrays."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stolon.core.dtypes import F32, F64, I64, Array
from stolon.core.errors import InputError
from stolon.core.memo import cached_property
from stolon.core.ports import Port
from stolon.program.objective import Objective
from stolon.train.checks import as_array
from stolon.train.data.decoders import IDS, DecoderFeeds
from stolon.train.data.loss_functions import port_of, traced_objective
from stolon.train.losses.named import IGNORED, BuiltinLoss, CrossEntropy, MeanSquaredError, OnOutput
from stolon.train.problem import Batch, Problem


class BatchForm:
    """What all batches with the same names and types share. Each has a program of its own."""

    def __init__(self, problem: Problem, objective: Objective) -> None:
        self._problem, self.objective, self.feeder = problem, objective, problem.feeder(objective.batch)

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
    def __init__(self, problem: Problem, decoder: DecoderFeeds | None) -> None:
        self._problem, self._decoder = problem, decoder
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
            self._forms[ports] = BatchForm(problem, problem.objective(None, outputs, ports)).in_inference
        return FedBatch(self._forms[ports], self._forms[ports].feeder.next_inputs(feeds)[0])

    def stand_ins(self, shapes: Mapping[str, Sequence[int]]) -> FedBatch:
        """Until a function has seen a batch, its own arrays are taken to be floats."""
        if (form := self._first_form()) is None:
            known = {port.name: shapes[port.name] for port in self._feeds if port.name in shapes}
            feeder = self._problem.feeder(self._feeds)
            batch = {name: np.broadcast_to(np.float32(), shape) for name, shape in shapes.items()}
            batch |= zip((port.name for port in self._feeds), feeder.stand_ins(known)[0], strict=True)
            form = self._function_form(batch)
        arrays = form.feeder.stand_ins(shapes)[0]
        if self.usual and form.objective.targets and self._decoder and self._problem.target not in shapes:
            ids = next(x for port, x in zip(self._feeds, arrays, strict=False) if port.name == IDS)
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

    def _builtin_form(self, is_soft: bool) -> BatchForm:
        """A target's sizes are left free, so that the loss reports a mismatch in its own words."""
        if is_soft not in self._forms:
            problem = self._problem
            loss, (output,) = problem.loss, problem.outputs
            assert not callable(loss)
            free = None if output.shape is None else (None,) * len(output.shape)
            target = Port(problem.target, F64 if output.dtype == F64 else F32, free)
            if isinstance(loss, CrossEntropy) and not is_soft:
                target = Port(target.name, I64, free and free[:-1])
            targets = (target,) if loss else ()
            objective = problem.objective(OnOutput(loss, output.name), (output.name,), self._feeds, targets)
            self._forms[is_soft] = BatchForm(problem, objective)
        return self._forms[is_soft]

    def _holds_probabilities(self, target: Array) -> bool:
        shape = self._problem.outputs[0].shape
        is_by_class = bool(shape) and target.ndim == len(shape or ()) and target.shape[-1] != 1
        return isinstance(self._problem.loss, CrossEntropy) and is_by_class

    def _function_form(self, batch: Batch) -> BatchForm:
        """The function is traced again only for other keys, or for arrays of another kind."""
        problem, keys = self._problem, frozenset(name for name, x in batch.items() if x is not None)
        for seen, form in self._traced:
            targets = form.objective.targets
            if seen == keys and all(port == port_of(batch, port.name, problem.dtype) for port in targets):
                return form
        form = BatchForm(problem, traced_objective(problem, self._feeds, batch))
        self._traced.append((keys, form))
        return form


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
