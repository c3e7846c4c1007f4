"""Links over InfiniBand or RoCE. The sender's card writes into the receiver's buffer."""

import errno
import secrets
import struct
import time
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from stolon.core.errors import DeviceError
from stolon.core.sizes import format_size
from stolon.distributed.transport.link import Link, Payload, ReceiveBuffer, in_pieces
from stolon.memory.arrays import RawMemory
from stolon.system import forks
from stolon.system.extras import pip_install
from stolon.system.pages import pinnable_pages
from stolon.system.rdma_ports import port_towards

try:
    import ibverbs as verbs
except ImportError as error:
    raise DeviceError(
        f"RDMA needs Linux, its package libibverbs (or rdma-core), and {pip_install('stolon[rdma]')}: {error}"
    ) from error

# Registering each tensor would cost more than copying it, so tensors leave through a ring of slots.
SLOTS, SLOT_BYTES = 4, 256 << 10
_LOCATION = struct.Struct("<QI")  # an address, and its key
# A try lasts half a second, which is 4 us times 2 ** 17. Soft-RoCE takes 7 retries to mean no end.
_TIMEOUT, _RETRIES = 17, 6
_HOPS = 64  # RoCE v2 may cross routers
_REMOTE_WRITE = verbs.AccessFlags.LOCAL_WRITE | verbs.AccessFlags.REMOTE_WRITE


class RdmaLink(Link):
    """A reliable connection. It has a protection domain to itself, so no other can use its buffers' keys."""

    overhead = SLOTS * SLOT_BYTES

    def __init__(self, address: str) -> None:
        self._port = port = port_towards(urlsplit(address).hostname if address.startswith("tcp:") else None)
        try:
            devices = {device.name: device for device in verbs.get_device_list()}
            context = devices[port.device].open()
            self._domain, self._completions = context.alloc_pd(), context.create_cq(SLOTS)
            wanted = verbs.QPInitAttr(self._completions, self._completions, max_send_wr=SLOTS, max_recv_wr=1)
            self._queue = self._domain.create_qp(wanted)
            about, gid = context.query_port(port.number), context.query_gid(port.number, port.gid_index)
        except (OSError, KeyError) as error:
            raise DeviceError(
                f"cannot open the RDMA device {port.device}: {error!r}. Install its driver, from "
                "ibverbs-providers or rdma-core, give a container its files, and raise `ulimit -l`"
            ) from error
        self._own = verbs.local_qp_info(self._queue, about, gid, port=port.number, psn=secrets.randbits(24))
        self.greeting, self._ring = self._own.to_bytes(), _Registered(self._domain, self.overhead, 0)
        forks.watch(self)

    @classmethod
    def check(cls) -> None:
        port_towards(None)

    def after_fork(self) -> None:
        forks.abandon(self._queue)

    def meet(self, greeting: bytes) -> None:
        theirs, queue = verbs.QPInfo.from_bytes(greeting), self._queue
        queue.to_init(self._port.number, verbs.AccessFlags.REMOTE_WRITE)
        queue.to_rtr(theirs, self._port.gid_index, mtu=min(self._own.mtu, theirs.mtu), hop_limit=_HOPS)
        queue.to_rts(self._own.psn, timeout=_TIMEOUT, retry_cnt=_RETRIES)

    def open(self, nbytes: int) -> ReceiveBuffer:
        buffer = _Registered(self._domain, nbytes, _REMOTE_WRITE)
        memory = np.asarray(RawMemory(buffer.region.addr, nbytes, buffer))
        return ReceiveBuffer(memory, _LOCATION.pack(buffer.region.addr, buffer.region.rkey))

    def write(self, location: bytes, payloads: Sequence[Payload]) -> Iterable[Payload]:
        """One slot is filled while the card reads the others. They complete in order."""
        pieces = list(in_pieces(payloads, SLOT_BYTES))
        for number, (offset, data) in enumerate(pieces):
            if number >= SLOTS:
                self._await_completion()
            (address, key), start = _LOCATION.unpack(location), number % SLOTS * SLOT_BYTES
            self._ring.memory[start : start + len(data)] = data
            request = verbs.SendWR(
                sg_list=[self._ring.region.sge(len(data), start)],
                opcode=verbs.WROpcode.RDMA_WRITE,
                send_flags=verbs.SendFlags.SIGNALED,
                remote_addr=address + offset,
                rkey=key,
            )
            self._queue.post_send(request)
        for _ in pieces[-SLOTS:]:
            self._await_completion()
        return ()

    def close(self) -> None:
        self._queue.close()

    def _await_completion(self) -> None:
        """The card gives up on a silent peer by itself, within seconds."""
        while not (done := self._completions.poll(1)):
            time.sleep(0)
        done[0].raise_for_status()


class _Registered:
    """Memory that the card can reach. It is taken from the card before it is freed."""

    def __init__(self, domain: Any, nbytes: int, access: int) -> None:
        self.memory = pinnable_pages(nbytes)
        try:
            self.region = verbs.reg_tensor(domain, self.memory, access)
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.EPERM):
                raise
            raise DeviceError(
                f"cannot lock {format_size(nbytes)} more in memory for RDMA. Raise the limit with "
                "`ulimit -l unlimited`, or in a container with `--ulimit memlock=-1`"
            ) from error
        forks.watch(self)

    def after_fork(self) -> None:
        forks.abandon(self.region)
