"""The launches that a memory limit adds, on a GPU: bytes pass between files and the device."""

import ctypes

import numpy as np

from stolon.backends.cpu.abi import PANEL_CHUNK, TRANSFER_FAILED
from stolon.backends.gpu.command_queue import CommandQueue
from stolon.core.dtypes import I64, U8, Array
from stolon.system.file_io import prefetch, read_at, write_at


def transfer(queue: CommandQueue, kernel: str, units: int, file: int, *arguments: int) -> int:
    """As the CPU's kernel of that name: 0, or the number of the check that failed."""
    descriptor = ctypes.c_int64.from_address(file).value
    try:
        match kernel, arguments:
            case "read_rows", _:
                return _read_rows(queue, descriptor, units, *arguments)
            case "read_blocks", (offset, size, address):
                queue.upload(address, size, lambda piece, at: read_at(descriptor, piece.data, offset + at))
            case "write_blocks", (offset, size, address):
                queue.download(address, size, lambda piece, at: write_at(descriptor, piece.data, offset + at))
            case _:
                prefetch(descriptor, *arguments)
    except OSError:
        return TRANSFER_FAILED
    return 0


def _read_rows(queue: CommandQueue, file: int, count: int, *arguments: int) -> int:
    offset, rows, row_bytes, width, itemsize, indices, result = arguments
    queue.download_array(picked := np.empty(count, I64), indices)
    if not ((-rows <= picked) & (picked < rows)).all():
        return 1
    chunk = np.empty((PANEL_CHUNK // (width * itemsize), width, itemsize), U8)

    def fill(piece: Array, start: int) -> None:
        elements = piece.reshape(-1, itemsize)
        while len(elements):
            unit, done = divmod(start, row_bytes)
            panel, own = divmod(int(picked[unit]) % rows, width)
            part = chunk[: min(len(elements), (row_bytes - done) // itemsize)]
            read_at(file, part.reshape(-1).data, offset + (panel * row_bytes + done) * width)
            elements[: len(part)] = part[:, own]
            elements, start = elements[len(part) :], start + len(part) * itemsize

    queue.upload(result, count * row_bytes, fill)
    return 0
