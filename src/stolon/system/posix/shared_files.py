"""Memory that another process writes into. Only Linux has files that lie in memory alone."""

import ctypes
import os
import socket
from io import FileIO
from pathlib import Path

from stolon.system import nameless
from stolon.system.file_io import write_at
from stolon.system.finalisers import finalise
from stolon.system.posix import memory
from stolon.system.posix.libc import LIBC

_MADV_REMOVE = 9


class SharedPages:
    """Part of a file in memory, which is freed with this."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self.address, self.offset = memory.map_to_write(descriptor, offset, size), offset
        finalise(self, _free, self.address, size, os.getpid(), at_exit=False)


def _free(address: int, size: int, process: int) -> None:
    if process == os.getpid():  # a forked child would wipe its parent's pages
        LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_REMOVE)
    memory.unmap_file(address, size)


class SharedFiles:
    """This process's file and a peer's. Each maps only its own, so a page is resident in one process.

    The files have no names. Their descriptors travel through Unix sockets, of which this one is at `path`.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._own, self._size = path, nameless.in_memory(), 0
        self._theirs: FileIO | None = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind(os.fsencode(path))

    def share(self, name: str) -> None:
        """With the peer whose socket lies beside this one's. It comes before that peer's first `write`."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.connect(os.fsencode(self._path.with_name(name)))
            socket.send_fds(sender, [b"\0"], [self._own.fileno()])

    def extend(self, size: int) -> SharedPages:
        """No offset is used twice, so a write that comes late can harm nothing."""
        offset, self._size = self._size, self._size + size
        os.ftruncate(self._own.fileno(), self._size)
        return SharedPages(self._own.fileno(), offset, size)

    def write(self, data: memoryview, offset: int) -> None:
        """Into the peer's file."""
        if self._theirs is None:
            (descriptor,) = socket.recv_fds(self._socket, 1, 1)[1]
            os.set_inheritable(descriptor, False)
            self._theirs = FileIO(descriptor, "r+")
        write_at(self._theirs.fileno(), data, offset)

    def close(self) -> None:
        """Pages that are mapped stay valid."""
        self._socket.close()
        for file in filter(None, (self._own, self._theirs)):
            file.close()
        self._path.unlink(missing_ok=True)
