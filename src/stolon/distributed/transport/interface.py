"""What edges need of a network. `zeromq` is the one implementation."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

from stolon.core.dtypes import Array

Frames: TypeAlias = Sequence[bytes | Array]  # an array is of bytes, and is not changed until it has left


class LinkLost(ConnectionError):
    """Messages to `address` may not have arrived."""

    def __init__(self, address: str) -> None:
        super().__init__(f"the connection to {address} was refused or lost")
        self.address = address


class Sending(Protocol):
    def has_left(self, seconds: float) -> bool:
        """Waits at most that long for the transport to be done with the frames."""


class Mailbox(Protocol):
    """A node's end of all its connections. Messages are lists of frames, and arrive whole and in order.

    All `connect`s come first. Then one thread may receive while one other at a time sends.
    """

    address: str

    def connect(self, address: str) -> None: ...

    def send(self, address: str, frames: Frames, track: bool) -> Sending | None:
        """Never waits, and gives a `Sending` if it is to `track`. Raises `LinkLost`."""

    def receive(self) -> list[memoryview] | None:
        """Sleeps until a message comes, or `interrupt` makes it None. Raises `LinkLost`."""

    def interrupt(self) -> None: ...

    def close(self) -> None:
        """Drops whatever is unsent. Nobody may be sending or receiving."""


class Transport(Protocol):
    def mailbox(self, most_frame_bytes: int) -> Mailbox:
        """At a free address. It takes no frame that is much larger than `most_frame_bytes`."""
