"""The launches that a memory limit adds, on a GPU: bytes pass between files and the device."""

import ctypes
import os
from collections.abc import Callable

import numpy as np

from stolon.backends.cpu.abi import TRANSFER_FAILED
from stolon.backends.gpu.command_queue import CommandQueue
from stolon.core.dtypes import I64, U8, Array


def transfer(queue: CommandQueue, kernel: str, units: int, file: int, *arguments: int) -> int:
    """As the CPU's kernel of that name: 0, or the number of the check that failed."""
    descriptor = ctypes.c_int64.from_address(file).value
    try:
        if kernel == "read_rows":
            return _read_rows(queue, descriptor, units, *arguments)
        _BLOCKS[kernel](queue, descriptor, *arguments)
    except OSError:
        return TRANSFER_FAILED
    return 0


def _read(queue: CommandQueue, file: int, offset: int, size: int, address: int) -> None:
    queue.upload(address, size, lambda piece, start: _move(os.preadv, file, piece, offset + start))


def _write(queue: CommandQueue, file: int, offset: int, size: int, address: int) -> None:
    queue.download(address, size, lambda piece, start: _move(os.pwritev, file, piece, offset + start))


def _prefetch(_: CommandQueue, file: int, offset: int, size: int) -> None:
    if size and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file, offset, size, os.POSIX_FADV_WILLNEED)


def _read_rows(
    queue: CommandQueue,
    file: int,
    count: int,
    offset: int,
    rows: int,
    row_bytes: int,
    indices: int,
    result: int,
) -> int:
    picked = np.empty(count, I64)
    raw = picked.view(U8)
    queue.download(indices, raw.nbytes, lambda piece, start: np.copyto(raw[start:][: len(piece)], piece))
    if not ((-rows <= picked) & (picked < rows)).all():
        return 1

    def fill(piece: Array, start: int) -> None:
        while len(piece):
            row, within = divmod(start, row_bytes)
            part, piece = piece[: row_bytes - within], piece[row_bytes - within :]
            _move(os.preadv, file, part, offset + int(picked[row]) % rows * row_bytes + within)
            start += len(part)

    queue.upload(result, count * row_bytes, fill)
    return 0


def _move(call: Callable[[int, list[memoryview], int], int], file: int, piece: Array, offset: int) -> None:
    done = 0
    while done < len(piece):
        if not (moved := call(file, [piece[done:].data], offset + done)):
            raise OSError("the file is too short")
        done += moved


_BLOCKS: dict[str, Callable[..., None]] = {
    "read_blocks": _read,
    "write_blocks": _write,
    "prefetch_blocks": _prefetch,
}
