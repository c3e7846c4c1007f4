"""One stage's model, as its worker has loaded it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from stolon.backends.cpu.target import runnable_targets
from stolon.backends.discovery import placed
from stolon.core.dtypes import Array
from stolon.distributed.transport.edges import Edges
from stolon.distributed.workers.control import Message
from stolon.distributed.workers.files import ReceivedSource
from stolon.distributed.workers.pages import StagePages
from stolon.loading.linking import cache_for, link, new_shared
from stolon.loading.programs import Programs
from stolon.program.decoding import Decoding
from stolon.runtime.executor.request import Request, Stop, never
from stolon.runtime.offload.budget import Need, Use


@dataclass(frozen=True)
class Settings:
    """The options of `load`, for one stage."""

    device: str
    threads: int | None
    precision: str
    memory_limit: int | None
    fallback: bool
    placement: dict[str, str]  # only the globs that match in this stage
    transport: str
    decoding: Sequence[Any] | None  # the fields of a `Decoding`


class LoadedStage:
    def __init__(self, source: ReceivedSource, settings: Settings) -> None:
        self._shared = shared = new_shared(settings.device, settings.threads, settings.memory_limit, None)
        self.transport, self.admit = settings.transport, self._admit if shared.limit else None
        if shared.limit and (nbytes := source.bytes_in_memory()):
            self._file_claim = shared.limit.charge_file(nbytes)
        placement = placed(shared.device, settings.placement, settings.precision)
        programs = Programs(source, cache_for(shared), runnable_targets(settings.precision), (), placement)
        programs.decoding = Decoding(*settings.decoding) if settings.decoding else None
        self._executor, self._pages = link(programs, str(source), shared, settings.fallback), None
        if programs.decoding:
            page_bytes = self._executor.variants.latest.program.page_bytes
            self._pages = StagePages(shared.pool, page_bytes, self._claim if shared.limit else None)

    def run(self, feeds: dict[str, Array], stop: Stop) -> dict[str, Array]:
        fed = self._executor.feeder.next_inputs(self._pages.resolved(feeds) if self._pages else feeds)
        return self._executor.run(fed, None, Request(stop), None)

    def summary(self, shapes: Mapping[str, Sequence[int]], specialise: bool, edges: Edges) -> Message:
        """Unlike a caller's arrays, the tensors that a stage receives count towards its limit."""
        arrays, _ = stand_ins = self._executor.feeder.stand_ins(shapes)
        ports = zip(self._executor.signature.fed(()), arrays, strict=True)
        received = edges.bytes_to_receive({port.name: math.prod(x.shape) * x.itemsize for port, x in ports})
        return asdict(self._executor.summary(stand_ins, specialise, received))

    def _claim(self, nbytes: int) -> object:
        assert self._shared.limit
        return self._shared.limit.budget.admit_batch(Need(nbytes, use=Use.KEPT), never)

    def _admit(self, nbytes: int) -> object:
        """For memory that lies outside the pool."""
        return self._claim(nbytes), self._shared.pool.charge(nbytes, "tensors from other stages")
