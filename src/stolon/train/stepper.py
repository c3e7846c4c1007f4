"""One training step: the compiled backward pass, the checks on its result, and the update."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from stolon.backends.arrays import assign, overlap
from stolon.core.dtypes import I64, Array
from stolon.core.errors import StolonError
from stolon.loading.linking import link
from stolon.loading.programs import Programs
from stolon.memory.pool import paged
from stolon.runtime.calls.executor import Wanted
from stolon.runtime.calls.local import LocalExecutor
from stolon.runtime.calls.summary import Summary
from stolon.runtime.executor.request import PLAIN, Request
from stolon.runtime.executor.resources import SharedResources
from stolon.system.interrupts import deferred
from stolon.train.data.batches import BatchForm, BatchReader, FedBatch
from stolon.train.optimizers import Optimizer
from stolon.train.problem import Problem
from stolon.train.state import ACCUMULATED, GRADIENTS, ROW, SUMS, WEIGHTS, ParameterLayout, Snapshot, zeros
from stolon.train.statistics import RunningStatistics
from stolon.train.updates import Updates

SEED_STRIDE = 0x1E3779B97F4A7C15  # sets the ranks' seeds far from each other, and from any that people choose


class Stepper:
    """The weights change only after the loss and every gradient are known to be finite."""

    def __init__(
        self,
        problem: Problem,
        reader: BatchReader,
        programs: Programs,
        shared: SharedResources,
        optimizer: Optimizer,
        *,
        clip_norm: float | None,
        accumulate: int,
        seed: int,
        fallback: bool,
        rank: int,
    ) -> None:
        self.problem, self.shared, self.optimizer = problem, shared, optimizer
        self.clip_norm, self.accumulate, self.seed = clip_norm, accumulate, seed
        self.reader, self.name, self._rank = reader, programs.name, rank
        self.steps = self.updates = self.pending = 0
        self.gradient_norm = math.nan
        self.groups = optimizer.divided({name: problem.names[name] for name in problem.backward_order})
        self.layout = layout = ParameterLayout(problem.parameters, [names for _, names in self.groups])
        self.statistics = RunningStatistics(problem.norms, problem.statistics, layout.dtype)
        self.executor_of = cache(partial(_linked, programs, shared, fallback, len(layout.shapes)))
        if reader.usual:
            self.executor_of(reader.usual)  # so that a model which cannot be trained is refused at once
        self._updated = (WEIGHTS, *{state: None for own, _ in self.groups for state in own.needs()[0]})
        self.lasting = (*self._updated, *[ACCUMULATED] * (accumulate > 1))
        self._state_bytes = (len(self.lasting) + 1) * layout.nbytes
        sums = paged(layout.rows * layout.dtype.itemsize)  # for the norm; a GPU's are also downloaded
        self._kept_bytes = self._state_bytes + sums * (1 if shared.device is shared.host else 2)
        self._buffers: dict[str, Array] = {}
        # A limit that is too small is refused at the first batch, which tells what would do.
        self._claim = shared.limit and shared.limit.budget.keep(self._kept_bytes)
        self._request = Request()
        self._weights = [np.broadcast_to(layout.dtype.type(), shape) for shape in layout.shapes.values()]
        if not shared.limit or self._kept_bytes <= shared.limit.budget.limit:
            self._allocate()

    def buffer(self, name: str) -> Array:
        if not self._buffers:
            assert self.shared.limit is not None
            raise self.shared.limit.budget.refusal("training", 0)
        return self._buffers[name]

    def on_host(self, name: str) -> dict[str, Array]:
        """A buffer by initializer: views of it on the CPU, and otherwise of a copy."""
        return self.layout.parts(np.asarray(self.buffer(name)))

    def restore(self, saved: Snapshot) -> None:
        """Take over its counts, and what was written into the results of `on_host`."""
        for name in saved.arrays.keys() & self.lasting:
            places = self.layout.parts(self.buffer(name)).values()
            for place, part in zip(places, saved.arrays[name].values(), strict=True):
                if not overlap(place, part):
                    assign(place, part)
        self.steps, self.updates = saved.steps, saved.updates
        self.pending, self.seed = saved.pending, saved.seed

    def inputs(self, batch: FedBatch, share: float = 1) -> list[Array]:
        seed, objective = (self.seed + self._rank * SEED_STRIDE) % 2**63, batch.form.objective
        shares = [np.array(share, self.layout.dtype)] if objective.share else []
        statistics = () if objective.trains else self.statistics.arrays.values()
        return [*batch.arrays, np.array([seed, self.steps], I64), *shares, *self._weights, *statistics]

    def infer(self, batch: FedBatch, wanted: Wanted = None) -> dict[str, Any]:
        """For a form that does not train."""
        self.buffer(WEIGHTS)  # a limit may have had no room for them
        return self.executor_of(batch.form).run((self.inputs(batch), ()), wanted, PLAIN, None)

    def differentiate(
        self, batch: FedBatch, share: float = 1, on_finished: Callable[[Sequence[int]], None] | None = None
    ) -> tuple[Any, Array | None]:
        """Fill the buffer of gradients. Returns the loss as the objective gives it, and any moments."""
        inputs = self.inputs(batch, share)
        request = self._request._replace(on_finished=on_finished) if on_finished else self._request
        loss, *results = self.executor_of(batch.form).run((inputs, ()), None, request, None).values()
        moments = results.pop() if self.problem.norms else None
        for result, place in zip(results, self._request.out.values(), strict=True):
            if result is not place and not overlap(result, place):  # a constant, a twin, or made elsewhere
                assign(place, result)
        return loss, moments

    def step(self, batch: FedBatch) -> float:
        loss, moments = self.differentiate(batch)
        return self.apply(float(loss), moments)

    def estimate_statistics(self, batch: FedBatch, share: float) -> None:
        """Move the running statistics this share of the way to the batch's, and change nothing else."""
        _, moments = self.differentiate(batch)
        assert moments is not None
        with deferred():
            self.statistics.update(moments, share)

    def apply(self, loss: float, moments: Array | None) -> float:
        """The rest of a step, once the gradients are in their buffer. It happens whole or not at all."""
        pending = self.pending + 1
        is_finite = math.isfinite(loss) and (moments is None or np.isfinite(moments).all())
        if not (is_finite and math.isfinite(norm := self._updates.norm())):
            raise self._not_finite(loss)
        if is_due := pending == self.accumulate:
            if pending > 1:
                self._updates.add_accumulated()
                if not math.isfinite(norm := self._updates.norm() / pending):
                    raise self._not_finite(loss)
            clipping = 1 if self.clip_norm is None else min(1, self.clip_norm / (norm + 1e-6))
            for group in self._updates.groups:
                group.prepare(self.updates, clipping / pending)
        with deferred():
            if is_due:
                self._update()
                self.updates, self.gradient_norm = self.updates + 1, norm
            else:
                self._updates.accumulate()
            if moments is not None:
                self.statistics.update(moments)
            self.steps, self.pending = self.steps + 1, pending % self.accumulate
        return loss

    def summary(self, shapes: Mapping[str, Sequence[int]]) -> Summary:
        inputs = self.inputs(batch := self.reader.stand_ins(shapes))
        step = self.executor_of(batch.form).summary((inputs, ()), specialise=True, reserved=self._kept_bytes)
        return replace(step, weight_bytes=step.weight_bytes + self._state_bytes, output_shapes={})

    def _update(self) -> None:
        """As in PyTorch, weights that the loss did not depend on neither decay nor drift."""
        kept = []
        if conditional := self.problem.conditional:
            gradients = self.on_host(GRADIENTS)
            idle = [name for name in conditional if not (gradients[name].flat[0] or gradients[name].any())]
            states = (self._buffers[name] for name in self._updated)
            places = (parts[name] for parts in map(self.layout.parts, states) for name in idle)
            kept = [(place, np.array(place)) for place in places]
        for group in self._updates.groups:
            group.update()
        for place, values in kept:
            assign(place, values)
        if self.accumulate > 1:
            self._buffers[ACCUMULATED].fill(0)

    def _allocate(self) -> None:
        layout, shared = self.layout, self.shared
        for name in (GRADIENTS, *self.lasting):
            self._buffers[name] = zeros(name, (layout.rows, ROW), layout.dtype, shared, self._claim)
        self._buffers[SUMS] = zeros(SUMS, (layout.rows, 1), layout.dtype, shared, self._claim)
        groups = zip((optimizer for optimizer, _ in self.groups), layout.spans, strict=True)
        self._updates = Updates(groups, self._buffers, shared)
        weights = layout.parts(self._buffers[WEIGHTS])
        self.problem.read(self.statistics.arrays | weights)
        self._weights = list(weights.values())
        self._request = Request(out=dict(enumerate(layout.parts(self._buffers[GRADIENTS]).values(), 1)))

    def _not_finite(self, loss: float) -> StolonError:
        problem = f"the loss is {loss}"
        if math.isfinite(loss):
            gradients = self.on_host(GRADIENTS).items()
            faults = (f"the gradient of {name!r}" for name, x in gradients if not np.isfinite(x).all())
            problem = f"{next(faults, 'the mean or variance of a BatchNormalization')} is not finite"
        return StolonError(
            f"step {self.steps + 1}: {problem}, so the weights were left as they were. "
            "Look for NaN or infinity in the batch, or lower the learning rate"
        )


def _linked(
    programs: Programs, shared: SharedResources, fallback: bool, weights: int, form: BatchForm
) -> LocalExecutor:
    """It reads the weights, and writes any gradients, where the trainer keeps them."""
    objective = form.objective
    first = len(objective.inputs) - len(objective.parameters)
    gradients_at, weights_at = range(1, 1 + weights * objective.trains), range(first, first + weights)
    return link(programs.of_objective(objective), programs.name, shared, fallback, gradients_at, weights_at)
