"""ZeroMQ sockets: IPC in a private folder, or TCP with CURVE. Edges and the control channel both use them."""

import secrets
import shutil
import threading
from contextlib import suppress
from typing import TypeAlias

from stolon.core.errors import InputError, StolonError
from stolon.system.extras import pip_install
from stolon.system.files import socket_folder

try:
    import zmq
    from zmq.utils import z85
except ImportError as error:
    remedy = f"{pip_install('stolon[stages]')}, or 'stolon[ray]' for a cluster"
    raise StolonError(f"stages need ZeroMQ: {remedy}") from error

Socket: TypeAlias = "zmq.Socket[bytes]"

LOOPBACK = "127.0.0.1"  # for local stages, where there are no Unix sockets
SILENCE_SECONDS = 30  # after which TCP gives up on a peer that acknowledges nothing
_NAME_BYTES = 12
_FRAMING_BYTES = 1024  # ZeroMQ's limit on a frame also covers its handshake, and what CURVE adds


def new_key() -> str:
    """A job's secret. Whoever has it is a member of the job."""
    return zmq.curve_keypair()[1].decode()


def private_folder() -> str | None:
    return socket_folder(_NAME_BYTES)


def socket_name() -> str:
    """A new one, for which a private folder's path leaves room."""
    return secrets.token_hex(_NAME_BYTES // 2)


def remove_folder(folder: str) -> None:
    """Any node may do it, so that the folder goes even if the owner is killed."""
    shutil.rmtree(folder, ignore_errors=True)


class ZeroMq:
    """One process's sockets for a job.

    `place` is from `private_folder`. With a `key` from `new_key` it is instead the IP address at which
    the others reach this machine.
    """

    def __init__(self, place: str, key: str | None = None) -> None:
        if place in ("", "*", "0.0.0.0", "::"):
            raise InputError(f"stages listen on the address of one interface, not on {place!r}")
        self._place, self.is_local = place, key is None
        self._keys = None if key is None else (zmq.curve_public(key.encode()), key.encode())
        self.context: zmq.Context[Socket] = zmq.Context()
        self.context.setsockopt(zmq.LINGER, 0)
        if self._keys:  # without a guard, CURVE would let in any client that knows the public key
            requests: Socket = zmq.Socket(self.context, zmq.REP)  # which `destroy` leaves to its thread
            requests.bind("inproc://zeromq.zap.01")
            threading.Thread(None, _guard, "stolon-guard", [requests, self._keys[0]], daemon=True).start()

    def bind(self, kind: int, most_frame_bytes: int, backlog: int = 1000) -> tuple[Socket, str]:
        """A socket of a kind such as `zmq.PULL`, and the free address at which it listens.

        It reads at most `backlog` messages ahead on each connection.
        Read with `zmq.DONTWAIT` even after a poll: a peer that ends in mid-message can make it look ready.
        """
        socket = self.socket(kind, most_frame_bytes, is_server=True)
        socket.rcvhwm = backlog
        host = f"[{self._place}]" if ":" in self._place else self._place
        wanted = f"ipc://{self._place}/{socket_name()}" if self.is_local else f"tcp://{host}:*"
        try:
            socket.bind(wanted)
        except zmq.ZMQError as error:
            socket.close()
            raise StolonError(f"cannot listen at {wanted}: {zmq.strerror(error.errno or 0)}") from error
        return socket, socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def socket(self, kind: int, most_frame_bytes: int, *, is_server: bool = False) -> Socket:
        """Secured, but not yet bound or connected."""
        socket = self.context.socket(kind)
        socket.maxmsgsize = most_frame_bytes + _FRAMING_BYTES
        if self._keys is not None:
            socket.curve_publickey, socket.curve_secretkey = self._keys
            if is_server:
                socket.curve_server, socket.zap_domain = True, b"stolon"
            else:
                socket.curve_serverkey = self._keys[0]
            socket.ipv6 = ":" in self._place
        if not self.is_local and self._place != LOOPBACK:  # within a machine, no link is cut
            socket.tcp_keepalive, socket.tcp_maxrt = 1, SILENCE_SECONDS * 1000
            socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = SILENCE_SECONDS // 3
        return socket

    def close(self) -> None:
        """Closes any socket that is still open, so the threads that use them must have ended."""
        self.context.destroy(linger=0)


def _guard(requests: Socket, public_key: bytes) -> None:
    """Answers ZeroMQ's authentication protocol. pyzmq's own guard needs an event loop that Windows lacks."""
    member = [b"CURVE", z85.decode(public_key)]
    with requests, suppress(zmq.ContextTerminated):
        while True:
            version, number, _, _, _, *credentials = requests.recv_multipart()
            requests.send_multipart(
                [version, number, b"200" if credentials == member else b"400", b"", b"", b""]
            )
