"""The memory that received tensors are put in."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from stolon.core.dtypes import U8, Array
from stolon.distributed.transport.wire import MessagePart
from stolon.memory.arrays import Lease
from stolon.memory.planner import aligned
from stolon.memory.pool import Pool, paged
from stolon.runtime.executor.request import Stop
from stolon.runtime.offload.budget import Budget, Need, Use


def land_in_numpy(parts: Sequence[MessagePart]) -> dict[str, Array]:
    """Each array owns its memory."""
    return {x.edge.name: np.ndarray(x.shape, x.edge.port.dtype, x.data).copy() for x in parts}


def land_in_pool(
    parts: Sequence[MessagePart], pool: Pool, budget: Budget | None, stop: Stop
) -> dict[str, Array]:
    """In one block, which is freed when the last of the arrays is."""
    if not parts:
        return {}
    sizes = [len(part.data or b"") for part in parts]
    *offsets, total = accumulate(map(aligned, sizes), initial=0)
    claim = budget and budget.admit_batch(Need(paged(total), use=Use.KEPT), stop)
    lease = Lease(pool, pool.allocate(total, f"the tensors received for step {parts[0].step}"))
    lease.claim = claim
    block, arrays = lease.array(U8, [total]), {}
    for part, offset, size in zip(parts, offsets, sizes, strict=True):
        room = block[offset : offset + size]
        room[:] = part.data
        arrays[part.edge.name] = room.view(part.edge.port.dtype).reshape(part.shape)
    return arrays
