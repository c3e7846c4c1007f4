"""CUDA's streams and events."""

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias, cast
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache
from cuda.bindings import driver as cu

from stolon.backends.cuda.blas import Blas
from stolon.backends.cuda.context import CudaContext, call
from stolon.backends.cuda.modules import CudaGraph, CudaModule, KernelCall
from stolon.backends.gpu.abi import BLAS_MATMUL, BlasMatmul
from stolon.backends.gpu.driver import GpuEvent, Module
from stolon.core.dtypes import Array
from stolon.core.memo import cached_property

MOST_ARGUMENTS = 4096  # a kernel's parameters take less than 32 KiB
MOST_RECORDINGS = 128  # for one module on one queue

Recording: TypeAlias = list[Callable[[], object]]


class CudaMark:
    def __init__(self, context: CudaContext, stream: Any) -> None:
        self._context = context
        self._event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DEFAULT.value)
        context.release_with(self, partial(call, cu.cuEventDestroy, self._event))
        call(cu.cuEventRecord, self._event, stream)

    def synchronize(self) -> None:
        with self._context:
            call(cu.cuEventSynchronize, self._event)

    def nanoseconds_since(self, earlier: GpuEvent) -> int:
        with self._context:
            milliseconds: float = call(cu.cuEventElapsedTime, cast(CudaMark, earlier)._event, self._event)
        return round(milliseconds * 1e6)


class CudaQueue:
    def __init__(self, context: CudaContext, priority: int) -> None:
        self._context = context
        with context:
            # CUDA counts the other way. Ours start from the middle, so that some can be lower.
            least, greatest = call(cu.cuCtxGetStreamPriorityRange)
            level = min(least, max(greatest, (least + greatest) // 2 - priority))
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
            self._stream = call(cu.cuStreamCreateWithPriority, flags, level)
        context.release_with(self, partial(call, cu.cuStreamDestroy, self._stream))
        # A launch takes a table of pointers to its arguments, and has copied them when it returns.
        self._arguments = np.zeros(MOST_ARGUMENTS, np.int64)
        self._table = self._arguments.ctypes.data + np.arange(MOST_ARGUMENTS) * self._arguments.itemsize
        self._table_address = self._table.ctypes.data
        # A key that has been seen only once has no recording.
        self._recordings = WeakKeyDictionary[Module, LRUCache[Hashable, Recording | None]]()
        self._heard: list[KernelCall] | None = None

    def upload(self, destination: int, source: Array) -> None:
        if source.nbytes:
            self._enqueue(cu.cuMemcpyHtoDAsync, int(destination), source.ctypes.data, source.nbytes)

    def download(self, destination: Array, source: int) -> None:
        if destination.nbytes:
            self._enqueue(cu.cuMemcpyDtoHAsync, destination.ctypes.data, int(source), destination.nbytes)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            self._enqueue(cu.cuMemcpyDtoDAsync, int(destination), int(source), nbytes)

    def zero(self, destination: int, nbytes: int) -> None:
        if nbytes:
            self._enqueue(cu.cuMemsetD8Async, int(destination), 0, nbytes)

    def launch(
        self, module: Module, kernel: str, groups: int, threads: int, arguments: Sequence[int]
    ) -> None:
        if not groups:
            return
        if self._heard is not None:
            self._heard.append(KernelCall(kernel, groups, threads, tuple(arguments)))
            return
        with self._context:
            if kernel == BLAS_MATMUL:
                self._blas.multiply(_matmul_of(arguments))
                return
            function = cast(CudaModule, module).function(kernel)
            struct.pack_into(f"{len(arguments)}q", self._arguments.data, 0, *arguments)
            shape = (groups, 1, 1, threads, 1, 1)
            call(cu.cuLaunchKernel, function, *shape, 0, self._stream, self._table_address, 0)

    def replay(self, key: Hashable, module: Module, enqueue: Callable[[], None]) -> None:
        if (recordings := self._recordings.get(module)) is None:
            recordings = self._recordings[module] = LRUCache(MOST_RECORDINGS)
        if key not in recordings:  # most keys never come again
            enqueue()
            recordings[key] = None
            return
        with self._context:
            if (recording := recordings[key]) is None:
                recording = recordings[key] = self._record(cast(CudaModule, module), enqueue)
            for step in recording:
                step()

    def stream_for_dlpack(self) -> int:
        return int(self._stream)

    def mark(self) -> GpuEvent:
        with self._context:
            return CudaMark(self._context, self._stream)

    @cached_property
    def _blas(self) -> Blas:
        return Blas(self._context, self._stream)

    def _record(self, module: CudaModule, enqueue: Callable[[], None]) -> Recording:
        """A graph for each run of kernels. Only a capture could put cuBLAS's into one."""
        calls = self._heard = []
        try:
            enqueue()
        finally:
            self._heard = None
        recording: Recording = []
        for is_blas, run in groupby(calls, lambda x: x.kernel == BLAS_MATMUL):
            if is_blas:
                recording += (partial(self._blas.multiply, _matmul_of(x.arguments)) for x in run)
            else:
                recording.append(partial(_launch, CudaGraph(self._context, module, [*run]), self._stream))
        return recording

    def _enqueue(self, function: Callable[..., Any], *arguments: object) -> None:
        with self._context:
            call(function, *arguments, self._stream)


def _matmul_of(arguments: Sequence[int]) -> BlasMatmul:
    return BlasMatmul(*map(int, arguments[: len(BlasMatmul._fields)]))


def _launch(graph: CudaGraph, stream: Any) -> None:
    call(cu.cuGraphLaunch, graph.handle, stream)
