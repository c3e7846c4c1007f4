"""Arrays wherever they lie: NumPy's on the CPU, and `GpuArray`s."""

import copy
import time
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from stolon.backends.cpu.device import Device, cpu
from stolon.backends.gpu.device import GpuArray
from stolon.core.errors import MemoryLimitError
from stolon.memory.arrays import Lease
from stolon.memory.pool import Pool

AnyArray: TypeAlias = Any  # an array of either kind. Most of the runtime needs only its type and shape


def device_of(array: AnyArray) -> Device:
    return array.gpu if isinstance(array, GpuArray) else cpu()


def overlap(a: AnyArray, b: AnyArray) -> bool:
    """Whether they may share memory."""
    if device_of(a) is not device_of(b):
        return False
    if isinstance(a, GpuArray):
        return bool(a.address < b.address + b.nbytes and b.address < a.address + a.nbytes)
    return np.may_share_memory(a, b)


def assign(destination: AnyArray, source: AnyArray, **details: Any) -> None:
    """Copy between arrays of one size. A profile shows it if it crosses devices."""
    start, (here, there) = time.perf_counter_ns(), map(device_of, (source, destination))
    if isinstance(source, GpuArray) and there is cpu() and destination.flags.c_contiguous:
        source.download(destination)
    else:
        destination[...] = source if there is not cpu() else np.asarray(source).reshape(destination.shape)
    if here is not there and (trace := cpu().trace):
        trace.span("copy", f"copy to {there}", start, bytes=source.nbytes, source=here.name, **details)


def copies(
    device: Device,
    pool: Pool,
    arrays: Sequence[AnyArray],
    owner: object,
    *,
    persistent: bool = False,
    claim: object = None,
) -> list[AnyArray]:
    """The arrays in a device's pool, one after another. Those of Python objects are copied outside it."""
    sizes = [array.nbytes for array in arrays]
    try:
        blocks = pool.allocate_together(sizes, owner, persistent=persistent)
    except MemoryLimitError:
        if device is cpu():
            raise
        blocks = [pool.allocate(size, owner, persistent=persistent) for size in sizes]  # a GPU caps each one
    leases = [Lease(pool, block) for block in blocks]
    results = []
    for array, lease in zip(arrays, leases, strict=True):
        lease.claim = claim
        if array.dtype.hasobject:
            results.append(copy.deepcopy(array))  # with the arrays of a sequence
        else:
            results.append(device.array(lease, array.dtype, array.shape))
            assign(results[-1], array)
    return results
