"""The owner's workers, and the thread that listens to them and watches over them."""

import atexit
import itertools
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

from stolon.core.errors import StolonError, WorkerError
from stolon.distributed.launch.launcher import Launcher
from stolon.distributed.pipeline import Pipeline
from stolon.distributed.transport.zeromq import LOOPBACK, ZeroMq, new_key, private_folder, remove_folder
from stolon.distributed.workers.control import Bootstrap, Inbox, Message
from stolon.distributed.workers.remote import Remote

TICK_SECONDS = 0.1
CHECKUP_TICKS = 10  # also between heartbeats, unless a call has a timeout
START_SECONDS = 60
SILENCE_SECONDS = 10
STALL_SECONDS = 60  # far more than one library call may hold the GIL, or wait for a GPU
URGENT_SILENCE_SECONDS = 0.25  # enough to blame a worker for a call that is about to time out


class WorkerGroup:
    """It takes over `launcher`, and calls `on_close` when its last worker has gone."""

    def __init__(self, launcher: Launcher, on_close: Callable[[], object]) -> None:
        self.workers: dict[int, Remote] = {}  # by stage; one that is lost is removed
        self.pipeline: Pipeline | None = None
        self.warnings: deque[str] = deque()
        self.is_local = launcher.host is None
        self._launcher, self._numbers, self._process = launcher, itertools.count(), os.getpid()
        self._stopping, self._lock = False, threading.Lock()
        with ExitStack() as stack:
            stack.callback(on_close)
            stack.callback(launcher.close)
            self._folder = private_folder() if self.is_local else None
            if self._folder:
                stack.callback(remove_folder, self._folder)
            self._key = None if self._folder else new_key()
            self.network = ZeroMq(self._folder or launcher.host or LOOPBACK, self._key)
            stack.callback(self.network.close)
            self._inbox = Inbox(self.network)
            self._resources = stack.pop_all()
        self.connecting = threading.Lock()  # held to make sockets outside the watcher's thread
        self._watcher = threading.Thread(target=self._watch, name="stolon-watch", daemon=True)
        self._watcher.start()
        atexit.register(self.close)

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def check(self) -> None:
        if self.is_inherited:
            raise StolonError("the stages' workers serve the process that loaded the model; load it again")
        if self._stopping:
            raise StolonError("the model is closed")

    def start_worker(self, stage: int) -> Remote:
        with self._lock:
            self.check()
            number = next(self._numbers)
            bootstrap = Bootstrap(number, self._inbox.address, self._folder, self._key)
            self.workers[stage] = Remote(stage, number, self._launcher.start(stage, json.dumps(bootstrap)))
            return self.workers[stage]

    def stop(self) -> None:
        """Takes no lock, since the garbage collector may call it in any thread."""
        self._stopping = True

    def close(self) -> None:
        self.stop()
        if not self.is_inherited:
            self._watcher.join()

    def _watch(self) -> None:
        try:
            for tick in itertools.count():
                end = time.perf_counter() + TICK_SECONDS
                while message := self._inbox.receive(end - time.perf_counter()):
                    self._hear(message)
                    if time.perf_counter() > end + TICK_SECONDS:
                        break
                if self._stopping:
                    break
                self._inspect(tick)
        finally:
            self._stopping, error = True, StolonError("the model is closed")
            for worker in self._everyone():
                self._end_worker(worker, error)
            with self.connecting, self._resources:
                if self.pipeline:
                    self.pipeline.end(error)
            atexit.unregister(self.close)

    def _everyone(self) -> list[Remote]:
        with self._lock:
            return list(self.workers.values())

    def _end_worker(self, worker: Remote, error: StolonError) -> None:
        with self._lock:
            del self.workers[worker.stage]
        worker.end(error)

    def _hear(self, message: Message) -> None:
        if (worker := next((x for x in self._everyone() if x.number == message["worker"]), None)) is None:
            return
        match message["kind"]:
            case "hello":
                worker.greet(self.network, message["address"], message["echo"])
            case "heartbeat":
                worker.silence = None
            case "progress":
                worker.stuck_at = message["stuck_at"]
                if worker.stuck_at is None:
                    worker.stall = 0
            case "answer":
                worker.hear(message)
            case "warning":
                self.warnings.append(message["text"])
            case _ if self.pipeline:
                self.pipeline.hear(worker.stage, message)

    def _inspect(self, tick: int) -> None:
        """Time is counted in ticks, so that in which the owner itself was stopped is nobody's fault."""
        pipeline, workers = self.pipeline, self._everyone()
        is_checkup = tick % CHECKUP_TICKS == 0
        has_deadline = pipeline is not None and pipeline.has_deadline()
        is_urgent = pipeline is not None and pipeline.is_urgent()
        faults = {}
        for worker in workers:
            if worker.silence is not None:
                worker.silence += TICK_SECONDS
            elif is_checkup or has_deadline:
                worker.ping()
            if worker.has_started:
                worker.stall += TICK_SECONDS
            if is_checkup:
                worker.tell("checkup")  # by which it also knows that the owner lives
            if fault := _fault_of(worker, is_urgent):
                faults[worker.stage] = fault
        if not faults and pipeline and (culprit := pipeline.culprit()):
            faults = dict([culprit])
        if faults:
            self._blame(workers, faults)
        elif pipeline:
            pipeline.expire()

    def _blame(self, workers: list[Remote], faults: dict[int, str]) -> None:
        what = "; ".join(f"the worker of stage {stage} {fault}" for stage, fault in faults.items())
        error = WorkerError(f"{what}. The next call restarts it")
        for worker in workers:
            if worker.stage in faults:
                self._end_worker(worker, error)
        if pipeline := self.pipeline:
            pipeline.end(error)


def _fault_of(worker: Remote, is_urgent: bool) -> str | None:
    if ending := worker.process.ending():
        return ending
    silence = worker.silence or 0
    if not worker.has_started:
        return f"did not reach the owner in {START_SECONDS} s" if silence > START_SECONDS else None
    if silence > (URGENT_SILENCE_SECONDS if is_urgent else SILENCE_SECONDS):
        return f"is stopped or cut off: it has not answered for {silence:.1f} s"
    if worker.stall > STALL_SECONDS:
        state = f"it has slept in {worker.stuck_at}" if worker.stuck_at else "its Python has not answered"
        return f"is deadlocked: {state} for {STALL_SECONDS} s"
    return None
