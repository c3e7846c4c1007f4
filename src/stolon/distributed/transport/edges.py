"""The ends of the edges at one node, which is a worker or the owner."""

import threading
from collections.abc import Iterable, Mapping, Sequence

from stolon.core.dtypes import Array
from stolon.core.errors import InputError, StolonError
from stolon.distributed.transport.arrivals import Admit, Arrivals
from stolon.distributed.transport.departures import Departures
from stolon.distributed.transport.link import Link, laid_out
from stolon.distributed.transport.mailbox import ConnectionLost, Frames, Mailbox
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
from stolon.distributed.transport.zeromq import ZeroMq
from stolon.memory.pool import paged
from stolon.program.stages import OWNER, Edge
from stolon.system.interrupts import POLL_SECONDS, deferred


class Edges:
    """For each step in order, from zero, a node calls `receive` once, and `send` or `skip` once.

    One thread calls `receive` and `drain`, and reads the socket while it waits, so a step wakes no other.
    Any thread may call the rest.

    Under a memory limit, to which `admit` counts, no tensor is queued at either end, where it would take room
    from a run. Credit is then given only for the step that is asked for, and `drain` waits until all is sent.
    """

    def __init__(
        self,
        node: int,
        edges: Sequence[Edge],
        network: ZeroMq,
        link_type: type[Link],
        admit: Admit | None = None,
    ) -> None:
        self._node, self._link_type, self._admit = node, link_type, admit
        self._formats = {x.number: Format(x) for x in edges if node in (x.source, x.destination)}
        self._last_stage = max((max(x.source, x.destination) for x in edges), default=0)
        self._incoming: dict[int, list[Format]] = {}  # by peer
        self._outgoing: dict[int, list[Format]] = {}
        for form in self._formats.values():
            if form.edge.destination == node:
                self._incoming.setdefault(form.edge.source, []).append(form)
            if form.edge.source == node:
                self._outgoing.setdefault(form.edge.destination, []).append(form)
        # One of each peer's edges stands for its link.
        self._peers = {peer: formats[0] for peer, formats in (self._outgoing | self._incoming).items()}
        self._overhead = len(self._peers) * link_type.overhead
        self._claim = admit(self._overhead) if admit and self._overhead else None
        self._links: dict[int, Link] = {}
        self._arrivals: dict[int, Arrivals] = {}
        self._departures: dict[int, Departures] = {}
        self._sent = 0
        self._routes: Mapping[int, str] = {}
        self._fault: StolonError | None = None
        self._receiving, self._sending, self._closed = threading.Lock(), threading.RLock(), False
        self._mailbox = Mailbox(network, HEADER.size * len(self._formats), is_frugal=admit is not None)
        self.address = self._mailbox.address

    def connect(self, routes: Mapping[int, str]) -> None:
        """`routes` has each node's `address`. The others need not have connected yet."""
        with self._sending:
            self.check()
            self._routes = routes
            for peer, form in self._peers.items():
                self._mailbox.connect(routes[peer])
                self._links[peer] = link = self._link_type(routes[peer])
                self._transmit(peer, [[form.signal(MessageKind.GREETING, 0), link.greeting]])
                if peer in self._incoming:
                    self._arrivals[peer] = Arrivals(self._incoming[peer], link, self._admit)
                if peer in self._outgoing:
                    self._departures[peer] = Departures(self._outgoing[peer], link)
            if not self._admit:
                self._lend()

    @deferred()
    def send(self, step: int, tensors: Mapping[str, Array] | None, *, copy: bool = False) -> None:
        """Never waits for a receiver. Unless they are copied, the arrays must not change afterwards.

        An `InputError` means that nothing was sent, and the caller should `skip`.
        """
        with self._sending:
            self.check()
            if step != self._sent:
                raise InputError(f"step {self._sent} is the next to be sent, not step {step}")
            parcels = [queue.parcel(step, tensors, copy) for queue in self._departures.values()]
            self._sent += 1
            for (peer, queue), parcel in zip(self._departures.items(), parcels, strict=True):
                queue.waiting.append(parcel)
                self._transmit(peer, queue.flush())
            self.check()

    def skip(self, step: int) -> None:
        """Tell every receiver that the step failed or was cancelled."""
        self.send(step, None)

    def drain(self) -> None:
        """Wait until no step that was sent lacks credit."""
        while any(queue.waiting for queue in self._departures.values()):
            self._listen()
        while not self._mailbox.has_sent_all(POLL_SECONDS):
            self.check()

    def receive(self) -> dict[str, Array] | StolonError | None:
        """The next step's tensors by name, or why there was no room for them, or None if a sender skipped it.

        The tensors lie in blocks that are used again once nobody refers to them.
        """
        self.check()
        if self._admit:
            self._lend()
        while not all(queue.has_step() for queue in self._arrivals.values()):
            self._listen()
        with self._receiving:
            self.check()
            shares = [queue.take_step() for queue in self._arrivals.values()]
            self._drop_idle_blocks() if self._admit else self._lend()
        tensors = [share for share in shares if isinstance(share, dict)]
        if len(tensors) < len(shares):
            return next((share for share in shares if isinstance(share, StolonError)), None)
        return {name: array for share in tensors for name, array in share.items()}

    def bytes_to_receive(self, sizes: Mapping[str, int]) -> int:
        """What a memory limit counts for a step whose tensors have those sizes in bytes."""
        totals = (laid_out(sizes[x.edge.name] for x in formats)[1] for formats in self._incoming.values())
        return self._overhead + sum(paged(total) for total in totals if total)

    def check(self) -> None:
        """Raises the fault that has ended these edges, if one has."""
        if self._fault is not None:
            raise self._fault.with_traceback(None)

    def close(self) -> None:
        """At once: what is unsent is dropped, and waits raise. Arrays that were received stay valid."""
        self._fail(StolonError(f"the edges of {node_name(self._node)} are closed"))
        with self._receiving, self._sending:
            if not self._closed:
                self._closed = True
                for link in self._links.values():  # first, so that no write outlives its block
                    link.close()
                for queue in self._departures.values():
                    queue.waiting.clear()
                self._links, self._arrivals, self._departures, self._claim = {}, {}, {}, None
                self._mailbox.close()

    def _lend(self) -> None:
        """An edge has a step in flight for each stage that it skips, and every edge has one to spare."""
        position = self._last_stage + 1 if self._node == OWNER else self._node
        with self._sending:
            for peer, queue in self._arrivals.items():
                self._transmit(peer, queue.lend(1 if self._admit else position - peer + 1))

    def _drop_idle_blocks(self) -> None:
        for queue in self._arrivals.values():
            queue.drop_idle_blocks()

    def _transmit(self, peer: int, messages: Iterable[Frames]) -> None:
        with self._sending:
            try:
                for frames in () if self._fault else messages:
                    self._mailbox.send(self._routes[peer], frames)
            except OSError as error:
                self._fail(self._loss(peer, error))
            except BaseException:  # it may leave half a step
                self._fail(EdgeError(f"the sending to {node_name(peer)} was interrupted"))
                raise

    def _listen(self) -> None:
        """Wait for one message."""
        with self._receiving:
            self.check()
            try:
                if (frames := self._mailbox.receive()) is not None:
                    self._hear(parse(frames, self._formats))
            except ConnectionLost as lost:
                self._fail(self._loss(next(x for x in self._peers if self._routes[x] == lost.address), lost))
            except EdgeError as error:
                self._fail(error)
        self.check()

    def _hear(self, parts: Sequence[MessagePart]) -> None:
        part = parts[0]
        peer = part.edge.source if part.edge.destination == self._node else part.edge.destination
        is_answer = part.kind in (MessageKind.CREDIT, MessageKind.REFUSAL)
        if part.kind == MessageKind.GREETING:
            try:
                self._links[peer].meet(bytes(part.frame))
            except (OSError, ValueError) as error:
                raise self._loss(peer, error) from error
        elif self._node != (part.edge.source if is_answer else part.edge.destination):
            raise EdgeError(f"{edge_name(part.edge)} was sent a message in the wrong direction", peer)
        elif is_answer:
            with self._sending:
                self._departures[peer].accept(part)
                self._transmit(peer, self._departures[peer].flush())
        elif part.kind == MessageKind.REQUEST:
            if self._admit and not self._arrivals[peer].suits(part.nbytes):
                self._drop_idle_blocks()  # another sender's may be too large for this step
            self._transmit(peer, list(self._arrivals[peer].grow(part)))
        elif part.kind == MessageKind.PIECE:
            self._arrivals[peer].add_piece(part)
        else:
            self._arrivals[peer].add(parts)

    def _fail(self, error: StolonError) -> None:
        with self._sending:
            if self._fault is None:
                self._fault = error
                self._mailbox.interrupt()

    def _loss(self, peer: int, cause: Exception) -> EdgeError:
        problem = f"lost its connection to {node_name(peer)} at {self._routes[peer]}"
        detail = "" if isinstance(cause, ConnectionLost) else f": {cause}"
        return EdgeError(f"{edge_name(self._peers[peer].edge)} {problem}{detail}", peer)
