"""The send and receive actors of one node, which is a worker or the owner."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from stolon.cluster.landing import land_in_numpy, land_in_pool
from stolon.cluster.routes import Routes
from stolon.cluster.transport import Frames, LinkLost, Sending, Transport
from stolon.cluster.windows import Arrivals, Departures, Steps
from stolon.cluster.wire import HEADER, EdgeError, Format, Kind, Part, edge_name, node_name, parse
from stolon.core.dtypes import Array
from stolon.core.errors import InputError, StolonError, Timeout
from stolon.core.limits import POLL_SECONDS
from stolon.memory.budget import Budget
from stolon.memory.pool import Pool
from stolon.program.stages import Edge
from stolon.runtime.request import Stop, never

CREDITS = 4
MOST_CREDITS = 256  # a transport can queue this many messages, and as many for credit


class Edges:
    """Steps count from zero. For each one, a node calls `receive` once, and `send` or `skip` once.

    Any thread may call them. A wait polls `stop`, which ends it by raising; with `never` it just sleeps,
    until `fail` or `close`. Senders may be `credits` steps ahead of the first that was not yet received.

    Tensors are received into `pool`, or else into arrays of their own. With a `budget`, none is queued at
    either end, where it would take room from a run: credit is given only for a step that is asked for, its
    tensors are claimed from the budget, and `send` returns when its own have left.
    """

    def __init__(
        self,
        node: int,
        edges: Iterable[Edge],
        transport: Transport,
        *,
        credits: int = CREDITS,
        batch: int = 1,
        pool: Pool | None = None,
        budget: Budget | None = None,
    ) -> None:
        if not 1 <= credits <= MOST_CREDITS:
            raise InputError(f"credits must be from 1 to {MOST_CREDITS}, not {credits}")
        mine = [edge for edge in edges if node in (edge.source, edge.destination)]
        self._node, self._credits, self._pool, self._budget = node, credits, pool, budget
        self._batch = min(batch, credits)  # the steps for which one message gives credit
        self._formats = {edge.number: Format(edge) for edge in mine}
        self.incoming = [edge for edge in mine if edge.destination == node]
        self.outgoing = [edge for edge in mine if edge.source == node]
        self._arrivals, self._sent = Arrivals(self.incoming), Steps()
        self._sources = {edge.source: self._formats[edge.number] for edge in reversed(self.incoming)}
        self._departures = {
            peer: Departures([edge for edge in self.outgoing if edge.destination == peer])
            for peer in dict.fromkeys(edge.destination for edge in self.outgoing)
        }
        self._leaving: list[Sending] = []
        self._addresses: dict[int, str] = {}
        self._fault: BaseException | None = None
        self._closed = False
        self._changed = threading.Condition()
        self._receiver = threading.Thread(target=self._listen, name="stolon-receive", daemon=True)
        largest = max((self._formats[edge.number].most_bytes for edge in self.incoming), default=0)
        self._mailbox = transport.mailbox(max(largest, HEADER.size * len(mine)))

    def register(self, routes: Routes) -> None:
        """Say where this node takes tensors, and credit. `connect` does it too."""
        mine = [_route(edge, self._node) for edge in (*self.incoming, *self.outgoing)]
        routes.register(dict.fromkeys(mine, self._mailbox.address))

    def connect(self, routes: Routes, timeout: float, stop: Stop = never) -> None:
        """Registers, and waits until the other end of every edge has."""
        self.register(routes)
        missing = {_route(edge, self._peer(edge)): edge for edge in (*self.outgoing, *self.incoming)}
        deadline, addresses = time.monotonic() + timeout, {}
        while True:
            for route, address in routes.look_up(list(missing)).items():
                addresses[self._peer(missing.pop(route))] = address
            if not missing:
                break
            if time.monotonic() > deadline:
                edge = next(iter(missing.values()))
                absent = node_name(self._peer(edge))
                raise Timeout(
                    f"no route for {edge_name(edge)}: {absent} did not register it in {timeout:g} s"
                )
            stop()
            time.sleep(POLL_SECONDS)
            self.check()
        with self._changed:
            self.check()
            for address in addresses.values():
                self._mailbox.connect(address)
            self._addresses = addresses
            self._receiver.start()
            if self._budget is None:
                self._allow(self._credits)

    def send(
        self, step: int, tensors: Mapping[str, Array | None], stop: Stop = never, *, copy: bool = False
    ) -> None:
        """Takes a tensor for each outgoing edge, by name. A receiver goes on without one that is None.

        Unless they are copied, the arrays must not change afterwards. It waits only if more than `credits`
        steps are waiting for credit; if `stop` ends that wait, the step is still sent. An `InputError` means
        that nothing was, and the caller should `skip`.
        """
        messages = {peer: self._encode(step, x.edges, tensors, copy) for peer, x in self._departures.items()}
        self._post(step, messages, stop)

    def skip(self, step: int, stop: Stop = never) -> None:
        """Tell every receiver that the step failed or was cancelled."""
        messages = {
            peer: [b"".join(self._formats[edge.number].signal(Kind.SKIP, step) for edge in queue.edges)]
            for peer, queue in self._departures.items()
        }
        self._post(step, messages, stop)

    def receive(self, step: int, stop: Stop = never) -> dict[str, Array] | None:
        """All of a step's tensors by name, or None if a sender skipped it.

        If `stop` ends the wait for them, ask again. After a `MemoryLimitError` the step is spent.
        """
        with self._changed:
            if step in self._arrivals.taken:
                raise InputError(f"step {step} was received already")
            if self._budget is not None:
                self._allow(step + 1)
        self._wait(partial(self._arrivals.has_all, step), stop)
        with self._changed:
            parts = self._arrivals.take(step)
            if self._budget is None:
                self._allow(self._arrivals.taken.floor // self._batch * self._batch + self._credits)
        if any(part.kind == Kind.SKIP for part in parts):
            return None
        parts = [part for part in parts if part.kind == Kind.TENSOR]
        if self._pool is None:
            return land_in_numpy(parts)
        return land_in_pool(parts, self._pool, self._budget, stop)

    def check(self) -> None:
        """Raises the fault that has ended these edges, if one has."""
        if self._fault is not None:
            raise self._fault.with_traceback(None)

    def fail(self, error: BaseException) -> None:
        """Every wait, now or later, raises the first such error."""
        with self._changed:
            self._fault = self._fault or error
            self._changed.notify_all()

    def close(self) -> None:
        """At once: what is unsent is dropped. Arrays that were received stay valid."""
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self.fail(StolonError(f"the edges of {node_name(self._node)} are closed"))
            self._arrivals = Arrivals(self.incoming)
            for queue in self._departures.values():
                queue.waiting.clear()
        self._mailbox.interrupt()
        if self._receiver.is_alive() and self._receiver is not threading.current_thread():
            self._receiver.join()
        self._mailbox.close()

    def _encode(
        self, step: int, edges: Sequence[Edge], tensors: Mapping[str, Array | None], copy: bool
    ) -> Frames:
        headers, payloads = [], []
        for edge in edges:
            if edge.name not in tensors:
                raise InputError(f"step {step} has no tensor for {edge_name(edge)}")
            if (array := tensors[edge.name]) is None:
                headers.append(self._formats[edge.number].signal(Kind.ABSENT, step))
            else:
                header, payload = self._formats[edge.number].encode(step, array, copy=copy)
                headers.append(header)
                payloads.append(payload)
        return [b"".join(headers), *payloads]

    def _post(self, step: int, messages: Mapping[int, Frames], stop: Stop) -> None:
        with self._changed:
            self.check()
            if step in self._sent:
                raise InputError(f"step {step} was sent already")
            self._sent.add(step)
            for peer, frames in messages.items():
                self._departures[peer].waiting[step] = frames
                self._flush(peer)
            self.check()
        backlog, queues = self._credits if self._budget is None else 0, self._departures.values()
        self._wait(lambda: all(step not in x.waiting or len(x.waiting) <= backlog for x in queues), stop)
        for sending in self._leaving.copy():
            while not sending.has_left(POLL_SECONDS):
                self.check()
                stop()
        with self._changed:
            self._leaving = [sending for sending in self._leaving if not sending.has_left(0)]

    def _wait(self, is_over: Callable[[], bool], stop: Stop) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._fault is not None or is_over(), None if stop is never else POLL_SECONDS
                )
                self.check()
                if is_over():
                    return
            stop()

    def _allow(self, ceiling: int) -> None:
        """One header gives credit on all the edges that share a connection."""
        if ceiling > self._arrivals.ceiling:
            self._arrivals.ceiling = ceiling
            for peer, form in self._sources.items():
                self._transmit(peer, [form.signal(Kind.CREDIT, ceiling)])

    def _flush(self, peer: int) -> None:
        for frames in self._departures[peer].take_ready():
            if sending := self._transmit(peer, frames, track=self._budget is not None):
                self._leaving.append(sending)

    def _transmit(self, peer: int, frames: Frames, *, track: bool = False) -> Sending | None:
        if self._fault is None:
            try:
                return self._mailbox.send(self._addresses[peer], frames, track=track)
            except LinkLost as lost:
                self.fail(self._loss(lost))
            except BaseException:  # Ctrl-C between two frames leaves half a message
                self.fail(EdgeError(f"a message to {node_name(peer)} was interrupted"))
                raise
        return None

    def _listen(self) -> None:
        try:
            while self._accept(self._mailbox.receive()):
                pass
        except LinkLost as lost:
            self.fail(self._loss(lost))
        except Exception as error:
            self.fail(error)

    def _accept(self, frames: Sequence[memoryview] | None) -> bool:
        if frames is None:
            return False
        parts = parse(frames, self._formats)
        with self._changed:
            for part in parts:
                if part.kind == Kind.CREDIT:
                    self._accept_credit(part)
                else:
                    self._arrivals.add(part)
            self._changed.notify_all()
        return True

    def _accept_credit(self, part: Part) -> None:
        if part.edge.source != self._node:
            raise EdgeError(f"{edge_name(part.edge)} was sent credit in the wrong direction")
        queue = self._departures[part.edge.destination]
        queue.ceiling = max(queue.ceiling, part.step)
        self._flush(part.edge.destination)

    def _loss(self, lost: LinkLost) -> EdgeError:
        edges = (*self.outgoing, *self.incoming)
        edge = next(edge for edge in edges if self._addresses[self._peer(edge)] == lost.address)
        peer = self._peer(edge)
        return EdgeError(
            f"{edge_name(edge)} lost its connection to {node_name(peer)} at {lost.address}", peer
        )

    def _peer(self, edge: Edge) -> int:
        return edge.destination if edge.source == self._node else edge.source


def _route(edge: Edge, end: int) -> str:
    """An edge's tensors go to one end, and its credits to the other."""
    return f"{edge.number}/{'tensors' if end == edge.destination else 'credits'}"
