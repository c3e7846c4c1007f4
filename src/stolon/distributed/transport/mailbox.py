"""A node's end of the sockets that carry its edges' messages."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from stolon.core.dtypes import Array
from stolon.distributed.transport.zeromq import Socket, ZeroMq, zmq  # type: ignore[attr-defined]  # it says what to install

Frames: TypeAlias = Sequence[bytes | Array]  # an array is of bytes, and is not changed until it has left

MOST_FRAME_BYTES = 256 << 10
SHORT_BACKLOG = 2
_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class ConnectionLost(ConnectionError):
    """Messages to `address` may not have arrived."""

    def __init__(self, address: str) -> None:
        super().__init__(f"the connection to {address} was refused or lost")
        self.address = address


class Mailbox:
    """Messages are lists of frames, and arrive whole and in order.

    All `connect`s come first. Then one thread may receive while one other at a time sends. One that
    `is_frugal` reads only a few messages ahead, and knows when its own have left.
    """

    def __init__(self, network: ZeroMq, most_header_bytes: int, is_frugal: bool) -> None:
        self._network, self._is_frugal = network, is_frugal
        largest, backlog = max(MOST_FRAME_BYTES, most_header_bytes), SHORT_BACKLOG if is_frugal else 0
        self._inbox, self.address = network.bind(zmq.PULL, largest, backlog)
        self._outboxes: dict[str, Socket] = {}
        self._monitors: dict[Socket, str] = {}
        self._leaving: list[zmq.MessageTracker] = []
        self._bell, self._button = network.context.socket(zmq.PAIR), network.context.socket(zmq.PAIR)
        self._bell.bind(f"inproc://{self.address}")
        self._button.connect(f"inproc://{self.address}")
        self._poller = zmq.Poller()
        self._poller.register(self._inbox, zmq.POLLIN)
        self._poller.register(self._bell, zmq.POLLIN)

    def connect(self, address: str) -> None:
        outbox = self._outboxes[address] = self._network.socket(zmq.PUSH, 0)
        outbox.copy_threshold = MOST_FRAME_BYTES  # giving a frame back wakes a thread, which costs more
        outbox.sndhwm = 0  # credits bound it
        outbox.reconnect_ivl = -1  # a new connection would hide the messages that the old one lost
        monitor = outbox.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._monitors[monitor] = address
        self._poller.register(monitor, zmq.POLLIN)
        outbox.connect(address)

    def send(self, address: str, frames: Frames) -> None:
        """Never waits. pyzmq copies small frames, and lends ZeroMQ the others."""
        send: Callable[..., zmq.MessageTracker] = self._outboxes[address].send
        try:
            for frame in frames[:-1]:
                send(frame, _MORE)
            tracker = send(frames[-1], _NOW, copy=False, track=self._is_frugal)
        except zmq.Again as error:
            raise ConnectionLost(address) from error
        if self._is_frugal and not tracker.done:
            self._leaving.append(tracker)

    def has_sent_all(self, seconds: float) -> bool:
        """Waits about that long for ZeroMQ to give back the frames that it was lent."""
        with suppress(zmq.NotDone):
            while self._leaving:
                self._leaving[-1].wait(seconds)
                self._leaving.pop()
        return not self._leaving

    def receive(self) -> list[memoryview] | None:
        """Sleeps until a message comes, or `interrupt` makes it None."""
        while True:
            with suppress(zmq.Again):  # even after a poll, if a connection ended in mid-message
                frames = [self._inbox.recv(_NOW, copy=False)]
                while frames[-1].more:
                    frames.append(self._inbox.recv(_NOW, copy=False))
                return [frame.buffer for frame in frames]
            if self._bell in (ready := dict(self._poller.poll())):
                return None
            if self._inbox not in ready:
                raise ConnectionLost(self._monitors[next(iter(ready))])

    def interrupt(self) -> None:
        self._button.send(b"", _NOW)

    def close(self) -> None:
        """Drops whatever is unsent. Nobody may be sending or receiving."""
        for outbox in self._outboxes.values():
            outbox.disable_monitor()
        for socket in (*self._outboxes.values(), *self._monitors, self._inbox, self._bell, self._button):
            socket.close()
        if self.address.startswith("ipc://"):
            with suppress(OSError):
                Path(self.address.removeprefix("ipc://")).unlink()
