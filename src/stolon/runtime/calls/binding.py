"""Memory that the caller owns, for a model's weights or its workspace."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from stolon.core.dtypes import U8, Array
from stolon.core.errors import InputError
from stolon.core.guards import Bindings
from stolon.memory.planner import ALIGNMENT, aligned
from stolon.program.program import CPU
from stolon.runtime.calls.tensor import Tensor
from stolon.runtime.executor.executable import Executable
from stolon.runtime.executor.memory_policy import BoundPolicy, MemoryPolicy
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.variants import Variants
from stolon.system.interrupts import deferred

KEPT_PROMISES = 16


class BoundMemory:
    """What one model has been given, and the sizes that `summary` has quoted for it."""

    def __init__(self, resources: ModelResources) -> None:
        self._resources = resources
        self._moved: list[Executable] = []  # those whose weights lie in the caller's buffer
        self._promises: deque[tuple[Executable, Bindings]] = deque(maxlen=KEPT_PROMISES)

    def promise(self, executable: Executable, bindings: Bindings) -> None:
        self._promises.append((executable, bindings))

    @deferred()
    def bind(self, variants: Variants, weights: Array | None, workspace: Array | None) -> None:
        self._check_apart(weights, workspace)
        changed = [*self._moved, *(parts := variants.latest.with_bodies())]
        if weights is not None:
            for executable in self._moved:  # which may be other variants than are moved now
                executable.use_weights(executable.stored_weights)
            move_weights(parts, partial(_copies_in, weights))
            self._moved = parts
        if workspace is not None:
            if isinstance(self._resources.memory, BoundPolicy):
                self._resources.memory.move_to(workspace)
            else:
                self._resources.memory = BoundPolicy(self._resources.shared.pool_on, workspace)
        for executable, bindings in self._promises.copy():
            for table, sizes in executable.tables_with_bindings(bindings):
                with suppress(KeyError):  # it depends on data
                    table.reserve(sizes)
        for each in (variants, *(body for part in changed for body in part.bodies.values())):
            each.forget_shapes()

    def release(self) -> None:
        self._moved = []
        self._promises.clear()
        if isinstance(self._resources.memory, BoundPolicy):
            self._resources.memory = MemoryPolicy(self._resources.shared.pool_on)

    def _check_apart(self, weights: Array | None, workspace: Array | None) -> None:
        """Either that is left out stays where an earlier call has put it."""
        if workspace is None and isinstance(self._resources.memory, BoundPolicy):
            workspace = self._resources.memory.buffer
        held = [x for executable in self._moved for x in executable.weights] if weights is None else [weights]
        if workspace is not None and any(np.may_share_memory(x, workspace) for x in held):
            raise InputError("the buffer for weights and the workspace overlap")


def as_bytes(buffer: Any, purpose: str, least: int) -> Array:
    if isinstance(buffer, Tensor) and buffer.device.name != CPU:  # NumPy would be given a copy
        raise InputError(f"the {purpose} must be in the host's memory, and is on {buffer.device}")
    try:
        array = np.asarray(buffer if hasattr(buffer, "__array__") else memoryview(buffer))
    except TypeError as error:
        raise InputError(
            f"the {purpose} must be an array or a buffer, not {type(buffer).__name__}"
        ) from error
    if not (array.flags.writeable and array.flags.c_contiguous) or array.dtype.hasobject:
        raise InputError(f"the {purpose} must be writable and contiguous")
    if array.nbytes < least:
        raise InputError(
            f"the {purpose} is too small: it has {array.nbytes:,} bytes, and {least:,} are needed"
        )
    if array.size and array.ctypes.data % ALIGNMENT:
        raise InputError(f"the {purpose} is misaligned: its address must be a multiple of {ALIGNMENT}")
    return array.reshape(-1).view(U8)


def _distinct_weights(executables: Sequence[Executable]) -> dict[tuple[int, int], Array]:
    return {_identity(weight): weight for executable in executables for weight in executable.stored_weights}


def weight_bytes(executables: Sequence[Executable]) -> int:
    return sum(aligned(weight.nbytes) for weight in _distinct_weights(executables).values())


def move_weights(executables: Sequence[Executable], copy: Callable[[list[Array]], list[Array]]) -> None:
    """Has them read their weights from the copies that `copy` makes."""
    weights = _distinct_weights(executables)
    copies = dict(zip(weights, copy([*weights.values()]), strict=True))
    for executable in executables:
        executable.use_weights([copies[_identity(weight)] for weight in executable.stored_weights])


def _copies_in(buffer: Array, weights: list[Array]) -> list[Array]:
    copies = []
    for weight in weights:
        buffer[: weight.nbytes] = weight
        copies.append(buffer[: weight.nbytes])
        buffer = buffer[aligned(weight.nbytes) :]
    return copies


def _identity(weight: Array) -> tuple[int, int]:
    return weight.ctypes.data, weight.nbytes
