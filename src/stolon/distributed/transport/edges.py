"""The ends of the edges at one node, which is a worker or the owner."""

import threading
from collections.abc import Iterable, Mapping

from stolon.core.dtypes import Array
from stolon.core.errors import InputError, StolonError
from stolon.distributed.transport.interface import Frames, LinkLost, Sending, Transport
from stolon.distributed.transport.landing import land_in_numpy, land_in_pool
from stolon.distributed.transport.windows import Arrivals, Departures
from stolon.distributed.transport.wire import (
    HEADER,
    EdgeError,
    Format,
    MessageKind,
    MessagePart,
    edge_name,
    node_name,
    parse,
)
from stolon.memory.pool import Pool
from stolon.program.stages import Edge
from stolon.runtime.offload.budget import Budget
from stolon.system.interrupts import POLL_SECONDS


class Edges:
    """For each step in order, from zero, a node calls `receive` once, and `send` or `skip` once.

    One thread calls `receive` and `drain`, and reads the socket while it waits, so a step wakes no other.
    Any thread may call the rest. Senders may be `credits` steps ahead of the receiver.

    Tensors are received into `pool`, or else into arrays of their own. With a `budget`, none is queued at
    either end, where it would take room from a run: credit is given only for the step that is asked for, its
    tensors are claimed from the budget, and `drain` waits until the node's own have left.
    """

    def __init__(
        self,
        node: int,
        edges: Iterable[Edge],
        transport: Transport,
        credits: int,
        pool: Pool | None = None,
        budget: Budget | None = None,
    ) -> None:
        self._node, self._credits, self._pool, self._budget = node, credits, pool, budget
        self._formats = {x.number: Format(x) for x in edges if node in (x.source, x.destination)}
        incoming = [form for form in self._formats.values() if form.edge.destination == node]
        self._arrivals = Arrivals([form.edge for form in incoming])
        self._sources = {form.edge.source: form for form in incoming}  # one edge takes the credit for all
        self._departures: dict[int, Departures] = {}
        for form in self._formats.values():
            if form.edge.source == node:
                self._departures.setdefault(form.edge.destination, Departures()).formats.append(form)
        self._sent = 0
        self._leaving: list[Sending] = []
        self._routes: Mapping[int, str] = {}
        self._fault: StolonError | None = None
        self._receiving, self._sending, self._closed = threading.Lock(), threading.RLock(), False
        largest = max((form.most_bytes for form in incoming), default=0)
        self._mailbox = transport.mailbox(max(largest, HEADER.size * len(self._formats)))
        self.address = self._mailbox.address

    def connect(self, routes: Mapping[int, str]) -> None:
        """`routes` has each node's `address`. The others need not have connected yet."""
        with self._sending:
            self.check()
            self._routes = routes
            for peer in {*self._sources, *self._departures}:
                self._mailbox.connect(routes[peer])
        if self._budget is None:
            self._allow(self._credits)

    def send(self, step: int, tensors: Mapping[str, Array], *, copy: bool = False) -> None:
        """Never waits. Unless they are copied, the arrays must not change afterwards.

        An `InputError` means that nothing was sent, and the caller should `skip`.
        """
        self._post(step, [queue.message(step, tensors, copy) for queue in self._departures.values()])

    def skip(self, step: int) -> None:
        """Tell every receiver that the step failed or was cancelled."""
        self._post(step, [queue.skipping(step) for queue in self._departures.values()])

    def drain(self) -> None:
        """Wait until no step that was sent lacks credit."""
        while any(queue.waiting for queue in self._departures.values()):
            self._listen()
        while self._leaving:
            self.check()
            if self._leaving[-1].has_left(POLL_SECONDS):
                self._leaving.pop()

    def receive(self) -> dict[str, Array] | None:
        """The next step's tensors by name, or None if a sender skipped it. A `MemoryLimitError` spends it."""
        self.check()
        arrivals = self._arrivals
        if self._budget is not None:
            self._allow(arrivals.step + 1)
        while not arrivals.has_all():
            self._listen()
        parts = arrivals.pop_step()
        if self._budget is None and arrivals.ceiling - arrivals.step <= self._credits // 2:
            self._allow(arrivals.step + self._credits)  # half at a time, to spare messages
        if any(part.kind == MessageKind.SKIP for part in parts):
            return None
        if self._pool is None:
            return land_in_numpy(parts)
        return land_in_pool(parts, self._pool, self._budget, self.check)

    def check(self) -> None:
        """Raises the fault that has ended these edges, if one has."""
        if self._fault is not None:
            raise self._fault.with_traceback(None)

    def close(self) -> None:
        """At once: what is unsent is dropped, and waits raise. Arrays that were received stay valid."""
        self._fail(StolonError(f"the edges of {node_name(self._node)} are closed"))
        with self._receiving, self._sending:
            if not self._closed:
                self._closed, self._arrivals = True, Arrivals(())
                for queue in self._departures.values():
                    queue.waiting.clear()
                self._mailbox.close()

    def _fail(self, error: StolonError) -> None:
        with self._sending:
            if self._fault is None:
                self._fault = error
                self._mailbox.interrupt()

    def _post(self, step: int, messages: list[Frames]) -> None:
        with self._sending:
            self.check()
            if step != self._sent:
                raise InputError(f"step {self._sent} is the next to be sent, not step {step}")
            try:
                self._sent += 1
                for (peer, queue), frames in zip(self._departures.items(), messages, strict=True):
                    queue.waiting.append(frames)
                    self._flush(peer)
            except BaseException:  # it may leave half a message
                self._fail(EdgeError(f"the sending of step {step} was interrupted"))
                raise
            self.check()

    def _allow(self, ceiling: int) -> None:
        self._arrivals.ceiling = ceiling
        with self._sending:
            for peer, form in self._sources.items():
                self._transmit(peer, [form.signal(MessageKind.CREDIT, ceiling)], track=False)

    def _flush(self, peer: int) -> None:
        for frames in self._departures[peer].pop_ready():
            self._transmit(peer, frames, track=self._budget is not None)

    def _transmit(self, peer: int, frames: Frames, *, track: bool) -> None:
        try:
            if self._fault is None and (sending := self._mailbox.send(self._routes[peer], frames, track)):
                self._leaving.append(sending)
        except LinkLost as lost:
            self._fail(self._loss(lost))

    def _listen(self) -> None:
        """Wait for one message."""
        with self._receiving:
            self.check()
            try:
                frames = self._mailbox.receive()
                for part in () if frames is None else parse(frames, self._formats):
                    if part.kind == MessageKind.CREDIT:
                        self._accept_credit(part)
                    else:
                        self._arrivals.add(part)
            except LinkLost as lost:
                self._fail(self._loss(lost))
            except EdgeError as error:
                self._fail(error)
        self.check()

    def _accept_credit(self, part: MessagePart) -> None:
        if part.edge.source != self._node:
            raise EdgeError(f"{edge_name(part.edge)} was sent credit in the wrong direction")
        with self._sending:
            queue = self._departures[part.edge.destination]
            queue.ceiling = max(queue.ceiling, part.step)
            self._flush(part.edge.destination)

    def _loss(self, lost: LinkLost) -> EdgeError:
        peer = next(node for node, address in self._routes.items() if address == lost.address)
        edge = (self._sources.get(peer) or self._departures[peer].formats[0]).edge
        problem = f"lost its connection to {node_name(peer)} at {lost.address}"
        return EdgeError(f"{edge_name(edge)} {problem}", peer)
