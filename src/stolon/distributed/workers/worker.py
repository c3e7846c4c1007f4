"""The program of a worker process."""

import json
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from stolon.backends.cpu.device import cpu
from stolon.distributed.transport.choice import link_type
from stolon.distributed.transport.edges import Edges
from stolon.distributed.transport.zeromq import LOOPBACK, ZeroMq, remove_folder
from stolon.distributed.workers import control
from stolon.distributed.workers.control import Bootstrap, Inbox, Message, Outbox
from stolon.distributed.workers.files import ReceivedSource
from stolon.distributed.workers.progress import Progress
from stolon.distributed.workers.stage import LoadedStage, Settings
from stolon.distributed.workers.steps import Steps
from stolon.observe.trace import Trace
from stolon.system.processes import take_lifeline

EVENTS_PER_MESSAGE = 20_000


def main() -> None:
    """The bootstrap comes through standard input, which ends when the owner does."""
    pipe = take_lifeline()
    if line := pipe.readline():
        given = Bootstrap(*json.loads(line))
        lifeline = threading.Thread(None, _end_with_owner, "stolon-lifeline", [given, pipe], daemon=True)
        lifeline.start()
        try:
            _serve(given, host=sys.argv[2])
        except Exception:
            lifeline.join(1)  # if the owner has gone, that was the cause
            traceback.print_exc()
        os._exit(1)  # whatever its other threads are doing


def _end_with_owner(given: Bootstrap, pipe: BinaryIO) -> None:
    pipe.read(1)
    for _ in range(10):  # other threads and workers may still be making sockets
        if given.folder and Path(given.folder).exists():
            remove_folder(given.folder)
    os._exit(0)


def _serve(given: Bootstrap, host: str) -> None:
    """Load a stage and run its steps. On a cluster it returns if the owner falls silent, and else never.

    `host` is this machine's address on the cluster's network, and empty if there is no cluster.
    """
    network = ZeroMq(given.folder or host or LOOPBACK, given.key)
    inbox, tell = Inbox(network), partial(Outbox(network, given.owner).send, worker=given.number)
    warnings.showwarning = lambda message, *_: tell("warning", text=str(message))
    tell("hello", address=inbox.address, echo=control.start_echo(network, given.owner))
    worker, requests = _Worker(network, tell), ThreadPoolExecutor(1, "stolon-requests")
    while message := inbox.receive(control.ORPHAN_SECONDS if host else None):
        match message.pop("kind"):
            case "checkup":  # a worker that is deadlocked with the GIL held gives no answer
                tell("progress", stuck_at=worker.progress.stuck_at())
            case "cancel":
                worker.cancel(**message)
            case "request":
                requests.submit(worker.answer, **message)


class _Worker:
    """What the owner can ask for, one request at a time. An epoch is one set of connected edges."""

    _source: ReceivedSource
    _stage: LoadedStage
    _edges: Edges

    def __init__(self, network: ZeroMq, tell: Callable[..., None]) -> None:
        self._network, self._tell = network, tell
        self.progress, self._epoch = Progress(), -1
        self._steps: Steps | None = None
        self._events: list[Message] = []

    def answer(self, ticket: int, method: str, **arguments: Any) -> None:
        try:
            with self.progress:
                result = getattr(self, f"on_{method}")(**arguments)
            self._tell("answer", ticket=ticket, result=result)
        except Exception as error:
            self._tell("answer", ticket=ticket, error=control.encode_error(error))

    def cancel(self, epoch: int, step: int) -> None:
        if (steps := self._steps) and epoch == self._epoch:
            steps.cancel(step)

    def on_begin(self, label: str) -> None:
        self._source = ReceivedSource(label)

    def on_piece(self, name: str, data: bytes) -> None:
        self._source.append(name, data)

    def on_load(self, settings: Message) -> None:
        self._stage = LoadedStage(self._source, Settings(**settings))

    def on_listen(self, epoch: int, stage: int, edges: str) -> str:
        """Gives the address of this end of the edges."""
        self.on_disconnect(self._epoch)
        loaded, tell = self._stage, partial(self._tell, epoch=epoch)
        links = link_type(loaded.transport, self._network.is_local)
        self._edges = Edges(stage, control.decode_edges(edges), self._network, links, loaded.admit)
        self._epoch, self._steps = epoch, Steps(loaded, self._edges, self.progress, tell)
        return self._edges.address

    def on_connect(self, routes: list[tuple[int, str]]) -> None:
        assert self._steps
        self._steps.edges.connect(dict(routes))
        self._steps.start()

    def on_disconnect(self, epoch: int) -> None:
        if self._steps and epoch == self._epoch:
            self._steps.edges.close()
            self._steps = None

    def on_summary(self, shapes: dict[str, list[int]], specialise: bool) -> Message:
        return self._stage.summary(shapes, specialise, self._edges)

    def on_clock(self) -> int:
        return time.perf_counter_ns()

    def on_trace(self) -> int:
        """Gives the time from which the trace counts."""
        cpu().trace = trace = Trace()
        return trace.origin

    def on_events(self) -> list[Message]:
        """Ends the trace, and gives its next few events."""
        if trace := cpu().trace:
            if self._steps and self._steps.sending.acquire(timeout=0.1):  # the last send may be unrecorded
                self._steps.sending.release()
            cpu().trace, self._events = None, trace.all_events()
        some, self._events = self._events[:EVENTS_PER_MESSAGE], self._events[EVENTS_PER_MESSAGE:]
        return some


if __name__ == "__main__":
    main()
