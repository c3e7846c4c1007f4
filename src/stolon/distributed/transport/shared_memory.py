"""Links between the processes of one Linux machine."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from stolon.distributed.transport.link import Link, Payload, ReceiveBuffer
from stolon.distributed.transport.zeromq import socket_name
from stolon.memory.arrays import RawMemory
from stolon.system.posix.shared_files import SharedFiles


class SharedMemoryLink(Link):
    overhead = 0

    def __init__(self, address: str) -> None:
        path = Path(address.removeprefix("ipc://")).with_name(socket_name())  # in the job's private folder
        self._files, self.greeting = SharedFiles(path), path.name.encode()

    def meet(self, greeting: bytes) -> None:
        self._files.share(greeting.decode())

    def open(self, nbytes: int) -> ReceiveBuffer:
        pages = self._files.extend(nbytes)
        return ReceiveBuffer(np.asarray(RawMemory(pages.address, nbytes, pages)), b"%d" % pages.offset)

    def write(self, location: bytes, payloads: Sequence[Payload]) -> Iterable[Payload]:
        for offset, data in payloads:
            self._files.write(data.data, int(location) + offset)
        return ()

    def close(self) -> None:
        self._files.close()
