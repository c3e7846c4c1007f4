"""The way by which tensors' bytes reach one peer's memory. Everything else goes through the mailbox."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import ClassVar, NamedTuple

from stolon.core.dtypes import Array
from stolon.distributed.transport.mailbox import MOST_FRAME_BYTES, SHORT_BACKLOG
from stolon.memory.planner import aligned
from stolon.system.pages import pinnable_pages


class Payload(NamedTuple):
    """Bytes, and their place in a block."""

    offset: int
    data: Array


class ReceiveBuffer(NamedTuple):
    """The peer may write to it for as long as `memory` or any view of it lives."""

    memory: Array
    location: bytes  # as the peer's `write` takes it


class Link:
    """This one leaves the bytes to the sockets. Its subclasses write them into the peer's memory themselves.

    A failure of the connection is an `OSError`, and one that the user can mend is a `DeviceError`.
    """

    # The memory that it takes beside its buffers: here the backlog, and a frame before and after decryption.
    overhead: ClassVar[int] = (SHORT_BACKLOG + 2) * MOST_FRAME_BYTES
    greeting = b""  # for the other end's `meet`

    def __init__(self, address: str) -> None:
        """`address` is that of the peer's mailbox."""

    @classmethod
    def check(cls) -> None:
        """Raises a `DeviceError` if this machine has no such links."""

    def meet(self, greeting: bytes) -> None:
        """Both ends do so before either opens a buffer."""

    def open(self, nbytes: int) -> ReceiveBuffer:
        return ReceiveBuffer(pinnable_pages(nbytes), b"")

    def write(self, location: bytes, payloads: Sequence[Payload]) -> Iterable[Payload]:
        """Gives what the sockets have to carry. The rest has arrived."""
        return in_pieces(payloads, MOST_FRAME_BYTES)

    def close(self) -> None:
        """Buffers stay valid, and no more is written to them."""


def laid_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """The offsets of a step's tensors in its block, and the bytes that they take."""
    *offsets, total = accumulate(map(aligned, sizes), initial=0)
    return offsets, total


def in_pieces(payloads: Iterable[Payload], most_bytes: int) -> Iterator[Payload]:
    for offset, data in payloads:
        for start in range(0, len(data), most_bytes):
            yield Payload(offset + start, data[start : start + most_bytes])
