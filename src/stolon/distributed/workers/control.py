"""The control channel between the owner and a worker.

A message is a JSON object, an empty frame, and perhaps a frame of bytes. The object takes as many frames as
it needs, since ZeroMQ drops a connection in silence if one is too large.
"""

import json
import threading
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from stolon.core import errors
from stolon.core.errors import MemoryLimitError, StolonError, WorkerError
from stolon.distributed.transport.zeromq import ZeroMq, zmq  # type: ignore[attr-defined]  # it says what to install
from stolon.program import serialise
from stolon.program.stages import Edge

Message: TypeAlias = dict[str, Any]

PIECE_BYTES = 2 << 20  # of a file or of JSON, in one frame
ORPHAN_SECONDS = 120  # after which a worker on a cluster gives up on a silent owner


class Bootstrap(NamedTuple):
    """All that a new worker knows. It has a `folder` for Unix sockets, or a `key` for TCP."""

    number: int  # which no other worker of the job has had
    owner: str
    folder: str | None
    key: str | None


class Inbox:
    """For one thread."""

    def __init__(self, network: ZeroMq) -> None:
        self.socket, self.address = network.bind(zmq.PULL, PIECE_BYTES)

    def receive(self, seconds: float | None) -> Message | None:
        """Any bytes are under "data"."""
        while self.socket.poll(None if seconds is None else max(0, round(seconds * 1000))):
            with suppress(zmq.Again):  # a connection that ends in mid-message can make the socket look ready
                frames = self.socket.recv_multipart(zmq.DONTWAIT)
                gap = frames.index(b"")
                message: Message = json.loads(b"".join(frames[:gap]))
                return message | {"data": frames[-1]} if frames[gap + 1 :] else message
        return None


class Outbox:
    """For any thread, and it never waits. What is sent to a lost peer is dropped: heartbeats tell of that."""

    def __init__(self, network: ZeroMq, address: str) -> None:
        self.socket, self._lock = network.socket(zmq.PUSH, PIECE_BYTES), threading.Lock()
        self.socket.sndhwm = 0
        self.socket.reconnect_ivl = -1  # a new connection would hide the messages that the old one lost
        self.socket.connect(address)

    def send(self, kind: str, data: memoryview | None = None, **fields: Any) -> None:
        text = json.dumps({"kind": kind, **fields}).encode()
        frames = [*(text[start : start + PIECE_BYTES] for start in range(0, len(text), PIECE_BYTES)), b""]
        with self._lock, suppress(zmq.ZMQError):
            if not self.socket.closed:
                self.socket.send_multipart(frames if data is None else [*frames, data], zmq.DONTWAIT)

    def close(self) -> None:
        with self._lock:
            self.socket.close()


def start_echo(network: ZeroMq, owner: str) -> str:
    """An address that returns heartbeats to the owner. It needs no GIL, so no work can make it late."""
    inbox, outbox = Inbox(network), Outbox(network, owner)
    threading.Thread(
        target=zmq.proxy, args=(inbox.socket, outbox.socket), name="stolon-echo", daemon=True
    ).start()
    return inbox.address


def encode_edges(edges: Iterable[Edge]) -> str:
    return serialise.dumps(tuple((x.number, x.name, x.source, x.destination, x.port) for x in edges)).decode()


def decode_edges(text: str) -> list[Edge]:
    return [Edge(*fields) for fields in serialise.loads(text.encode())]


def encode_error(error: BaseException) -> Message:
    kind = next((x.__name__ for x in type(error).__mro__ if x.__module__ == errors.__name__), None)
    if not isinstance(error, StolonError):
        report = "".join(traceback.format_exception(error))
        return {"type": None, "text": f"{type(error).__name__}: {error}", "report": report}
    needed = error.needed_bytes if isinstance(error, MemoryLimitError) else 0
    return {"type": kind, "text": str(error), "report": error.report, "needed_bytes": needed}


def decode_error(fields: Message, stage: int) -> StolonError:
    """One of Stolon's errors keeps its type and its text."""
    kind = getattr(errors, fields["type"] or "", None)
    error: StolonError
    if kind is MemoryLimitError:
        error = MemoryLimitError(fields["text"], fields["needed_bytes"])
    elif isinstance(kind, type) and issubclass(kind, StolonError):
        error = kind(fields["text"])
    else:
        error = WorkerError(f"the worker of stage {stage} failed with {fields['text']}")
    error.report = fields["report"]
    error.add_note(f"in the worker of stage {stage}\n{error.report}".rstrip())
    return error
