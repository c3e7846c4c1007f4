"""Brings a split model's workers up, at first and after each failure."""

import copy
import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import asdict
from io import FileIO
from pathlib import Path
from typing import Any

from stolon.cache import Cache
from stolon.core.errors import ModelError, StolonError
from stolon.distributed.pipeline import Pipeline
from stolon.distributed.transport.choice import link_type
from stolon.distributed.transport.edges import Edges
from stolon.distributed.worker_group import WorkerGroup
from stolon.distributed.workers.control import PIECE_BYTES, encode_edges
from stolon.distributed.workers.remote import Remote, result_of
from stolon.distributed.workers.stage import Settings
from stolon.program.stages import OWNER, Split
from stolon.runtime.executor.request import Stop
from stolon.storage.source import Source
from stolon.system.interrupts import POLL_SECONDS, deferred
from stolon.system.waits import SturdyFuture

PIECES_IN_FLIGHT = 4


class Job:
    def __init__(
        self, source: Source, split: Split, settings: Sequence[Settings], group: WorkerGroup
    ) -> None:
        self.split, self.group, self._source, self._settings = split, group, source, settings
        self._name = "the model" if isinstance(source.content, bytes) else Path(str(source)).name
        self._link_type = link_type(settings[0].transport, group.network.is_local)
        self._digests: dict[FileIO, str] = {}
        self._check_unchanged()
        self._epochs, self._lock = itertools.count(), threading.Lock()
        self._pipeline: Future[Pipeline] | None = None

    def pipeline(self, stop: Stop) -> Pipeline:
        """Restarts what was lost. That goes on in a thread, even if `stop` ends the wait for it."""
        self.group.check()
        # A death before this call is not its failure, and is about to be noticed.
        while (running := self.running()) and any(worker.process.ending() for worker in running.workers):
            time.sleep(POLL_SECONDS)
        with deferred(), self._lock:
            coming = self._pipeline
            if coming is None or (coming.done() and (coming.exception() or coming.result().error)):
                coming = self._pipeline = SturdyFuture()
                threading.Thread(target=self._build, args=[coming], name="stolon-start", daemon=True).start()
        try:
            return result_of(coming, stop)
        except StolonError as error:  # which other callers may have too
            raise copy.copy(error) from None

    def label(self, stage: int) -> str:
        return f"stage {stage} of {self._name}"

    def running(self) -> Pipeline | None:
        pipeline = self.group.pipeline
        return pipeline if pipeline and pipeline.error is None else None

    def _build(self, coming: Future[Pipeline]) -> None:
        try:
            coming.set_result(self._connect(self._loaded_workers()))
        except BaseException as error:
            coming.set_exception(error)

    def _loaded_workers(self) -> list[Remote]:
        group = self.group
        workers = [group.workers.get(x.index) or group.start_worker(x.index) for x in self.split.stages]
        loads = {worker: self._load(worker) for worker in workers if not worker.is_loaded}
        for worker, load in loads.items():
            load.result()
            worker.is_loaded = True
        return workers

    def _load(self, worker: Remote) -> Future[Any]:
        """The worker compiles while the next one's files are sent."""
        self._check_unchanged()
        worker.started.result()
        unanswered = deque([worker.ask("begin", label=self.label(worker.stage))])
        for name, pieces in self.split.stages[worker.stage].files():
            for piece in itertools.chain([memoryview(b"")], pieces):  # even an empty file exists
                data = piece.cast("B") if piece.nbytes else memoryview(b"")
                for start in range(0, len(data) or 1, PIECE_BYTES):
                    unanswered.append(worker.ask("piece", data[start : start + PIECE_BYTES], name=name))
                    if len(unanswered) > PIECES_IN_FLIGHT:
                        unanswered.popleft().result()
        for answer in unanswered:
            answer.result()
        self._check_unchanged()
        return worker.ask("load", settings=asdict(self._settings[worker.stage]))

    def _connect(self, workers: list[Remote]) -> Pipeline:
        epoch, edges = next(self._epochs), self.split.edges
        depth, text = 2 * len(workers) + 2, encode_edges(edges)
        asked = {x.stage: x.ask("listen", epoch=epoch, stage=x.stage, edges=text) for x in workers}
        routes = {stage: answer.result() for stage, answer in asked.items()}
        with self.group.connecting:
            self.group.check()
            ends = Edges(OWNER, edges, self.group.network, self._link_type)
            routes[OWNER] = ends.address
            try:
                ends.connect(routes)
            except BaseException:
                ends.close()
                raise
            self.group.pipeline = pipeline = Pipeline(epoch, ends, workers, depth)
        try:
            for answer in [worker.ask("connect", routes=[*routes.items()]) for worker in workers]:
                answer.result()
        except StolonError as error:
            with self.group.connecting:
                pipeline.end(error)
            raise
        return pipeline

    def _check_unchanged(self) -> None:
        """Or a restarted stage would mix another model's weights with its neighbours'."""
        for file in (self._source.content, *self._source.weight_files.values()):
            if isinstance(file, FileIO):
                digest = Cache().digest(file)
                if self._digests.setdefault(file, digest) != digest:
                    raise ModelError(f"{file.name} was overwritten while the model was in use; load it again")
