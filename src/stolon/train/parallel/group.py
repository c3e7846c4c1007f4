"""One rank's part in data-parallel training."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np

from stolon.backends.arrays import assign
from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.train.data.batches import FedBatch
from stolon.train.losses.tracing import function_name
from stolon.train.parallel.buckets import Reduction
from stolon.train.parallel.ranks import Ranks
from stolon.train.state import GRADIENTS, WEIGHTS, Snapshot
from stolon.train.statistics import joined
from stolon.train.stepper import Stepper


class RankGroup:
    """Each rank differentiates its part of the joined loss, so the gradients only need to be added.

    What is collective must be called inside `Ranks.failing_together`.
    """

    def __init__(self, ranks: Ranks, stepper: Stepper, precision: str) -> None:
        problem, gradients = stepper.problem, stepper.buffer(GRADIENTS)
        self._ranks, self._problem, self._stepper = ranks, problem, stepper
        self._is_on_gpu = not isinstance(gradients, np.ndarray)
        self._on_host = np.empty(gradients.shape, gradients.dtype) if self._is_on_gpu else gradients
        self.places = np.zeros(ranks.count, int)  # the batches and ends of epochs that each has passed
        loss = problem.loss
        options = {
            "model": problem.fingerprint(),
            "loss": function_name(loss) if callable(loss) else loss,
            "output": [port.name for port in problem.outputs],
            "trainable": list(problem.dtypes),
            "optimizer": [replace(own, lr=0) for own, _ in stepper.groups],  # each step compares the rates
            "groups": [len(names) for _, names in stepper.groups],
            "clip_norm": stepper.clip_norm,
            "accumulate": stepper.accumulate,
            "seed": stepper.seed,
            "precision": precision,
        }
        ranks.agree("creating a trainer", options)
        self._broadcast([WEIGHTS])

    @property
    def place(self) -> int:
        return int(self.places[self._ranks.rank])

    def step(self, batch: FedBatch | None) -> float | None:
        """A rank with no batch adds nothing. If none has one there is no step, and no loss."""
        stepper, ranks = self._stepper, self._ranks
        count = 0 if batch is None else stepper.reader.count(batch)
        rate = sum(optimizer.learning_rate(stepper.updates) for optimizer, _ in stepper.groups)
        activity = f"at step {stepper.steps + 1}"
        has_batch, counts, rates = ranks.meet(activity, batch is not None, count, rate).T
        if (rates != rate).any():
            raise InputError(f"the ranks must have the same learning rate, but have {rates.tolist()}")
        if not has_batch.any():
            self.places += 1
            return None
        self.places += has_batch.astype(int)
        part, moments = self._sum_gradients(batch, counts.sum())
        loss, weight = ranks.meet(activity, *part).sum(axis=0).tolist()
        loss = loss / weight if weight else math.nan
        if _is_off(weight):
            self._on_host /= weight
        if self._is_on_gpu:
            assign(stepper.buffer(GRADIENTS), self._on_host)
        return stepper.apply(loss, self._join(moments) if self._problem.norms else None)

    def differentiate_alone(self, batch: FedBatch) -> None:
        stepper = self._stepper
        share = stepper.reader.multiple(batch) / max(stepper.reader.count(batch), 1)
        if _is_off(weight := float(stepper.differentiate(batch, share)[0][1])):
            stepper.differentiate(batch, share / weight)

    def end_epoch(self) -> Iterator[float]:
        """Apply the updates of the ranks that still have batches."""
        return iter(lambda: self.step(None), None)

    def resume(self, restore: Callable[[], Snapshot]) -> Snapshot:
        """Only rank 0 calls `restore`, which leaves the arrays in its buffers. The result has none."""
        header = asdict(replace(restore(), arrays={})) if self._ranks.rank == 0 else None
        self._ranks.meet("resuming")
        saved = Snapshot(**self._ranks.broadcast_json(header))
        self._broadcast(self._stepper.lasting)
        self.places[:] = [int(place) for place in saved.places.split()]
        return saved

    def _sum_gradients(self, batch: FedBatch | None, total: float) -> tuple[list[float], Array | None]:
        """Returns this rank's parts of the loss and of its count, and any moments."""
        stepper = self._stepper
        reduction = Reduction(self._ranks, stepper.layout, self._on_host)
        try:
            if batch is None:
                self._on_host.fill(0)
                return [0, 0], None
            on_finished = None if self._is_on_gpu else reduction.advance
            share = stepper.reader.multiple(batch) / max(total, 1)
            part, moments = stepper.differentiate(batch, share, on_finished)
            if self._is_on_gpu:
                assign(self._on_host, stepper.buffer(GRADIENTS))
            return [float(x) for x in part], moments
        finally:
            reduction.finish()  # after a failure too: the others hear of it only at the next meeting

    def _join(self, moments: Array | None) -> Array:
        every = np.zeros((self._ranks.count, 3, self._stepper.statistics.size), self._on_host.dtype)
        if moments is not None:
            every[self._ranks.rank] = moments
        self._ranks.wait(self._ranks.start_sum(every))
        return joined(every)

    def _broadcast(self, buffers: Sequence[str]) -> None:
        """And the running statistics."""
        for name in buffers:
            host = np.asarray(buffer := self._stepper.buffer(name))
            self._ranks.meet(f"sharing the {name}")
            self._ranks.broadcast(host)
            if host is not buffer:
                assign(buffer, host)
        self._ranks.broadcast(self._stepper.statistics.state)


def _is_off(weight: float) -> bool:
    """Whether the terms' shares fail to add up to 1, as when only the run could count a model's own loss."""
    return weight > 0 and not math.isclose(weight, 1, rel_tol=1e-6)
