"""One stage's model, as its worker has loaded it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from stolon.backends.cpu.target import runnable_targets
from stolon.backends.discovery import placed
from stolon.core.dtypes import Array
from stolon.distributed.workers.control import Message
from stolon.distributed.workers.files import ReceivedSource
from stolon.loading.linking import cache_for, link, new_shared
from stolon.loading.programs import Programs
from stolon.memory.planner import aligned
from stolon.memory.pool import paged
from stolon.runtime.executor.request import Request, Stop


@dataclass(frozen=True)
class Settings:
    """The options of `load`, for one stage."""

    device: str
    threads: int | None
    precision: str
    memory_limit: int | None
    fallback: bool
    placement: dict[str, str]  # only the globs that match in this stage


class LoadedStage:
    def __init__(self, source: ReceivedSource, settings: Settings) -> None:
        shared = new_shared(settings.device, settings.threads, settings.memory_limit, None)
        self.pool, self.budget = shared.pool, shared.limit.budget if shared.limit else None
        if shared.limit and (nbytes := source.bytes_in_memory()):
            self._claim = shared.limit.charge_file(nbytes)
        placement = placed(shared.device, settings.placement, settings.precision)
        programs = Programs(source, cache_for(shared), runnable_targets(settings.precision), (), placement)
        self._executor = link(programs, str(source), shared, settings.fallback)

    def run(self, feeds: Mapping[str, Array], stop: Stop) -> dict[str, Array]:
        return self._executor.run(self._executor.feeder.next_inputs(feeds), None, Request(stop), None)

    def summary(self, shapes: Mapping[str, Sequence[int]], specialise: bool) -> Message:
        """Unlike a caller's arrays, the tensors that a stage receives count towards its limit."""
        stand_ins = self._executor.feeder.stand_ins(shapes)
        received = paged(sum(aligned(math.prod(x.shape) * x.itemsize) for x in stand_ins[0]))
        return asdict(self._executor.summary(stand_ins, specialise, received))
