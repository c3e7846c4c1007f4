"""Launches that move bytes between a file and a slot. Their kernels come with the driver."""

from typing import NamedTuple

from stolon.backends.cpu.abi import TRANSFER_BLOCK
from stolon.core.dims import Dim, ceil_div
from stolon.ir.origin import Origin
from stolon.program.program import TRANSFER, Address, Launch
from stolon.runtime.offload.planning.launch_schedule import Task


class Extent(NamedTuple):
    """Bytes of a file. Its descriptor lies at the address `file`."""

    file: Address
    offset: Dim
    size: Dim


def read(source: Extent, slot: int, origin: Origin) -> Task:
    return _transfer("read_blocks", source, slot, origin, writes=(slot,))


def write(slot: int, destination: Extent, origin: Origin) -> Task:
    return _transfer("write_blocks", destination, slot, origin)


def prefetch(source: Extent, origin: Origin) -> Task:
    """Has the system start to read, and does not wait."""
    return Task((Launch("prefetch_blocks", TRANSFER, 1, 1, source, origin, 0, ()),))


def _transfer(kernel: str, extent: Extent, slot: int, origin: Origin, writes: tuple[int, ...] = ()) -> Task:
    units, arguments = ceil_div(extent.size, TRANSFER_BLOCK), (*extent, Address(slot))
    return Task((Launch(kernel, TRANSFER, units, 1, arguments, origin, 0, (), writes),))
