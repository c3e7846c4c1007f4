"""CUDA's streams and events."""

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache
from cuda.bindings import driver as cu

from stolon.backends.cuda.blas import Blas
from stolon.backends.cuda.context import CudaContext, call
from stolon.backends.cuda.modules import CudaGraph, CudaModule
from stolon.backends.gpu.abi import BLAS_MATMUL, BlasMatmul
from stolon.backends.gpu.driver import GpuEvent, Module
from stolon.core.dtypes import Array
from stolon.core.errors import DeviceError

MOST_ARGUMENTS = 4096  # a kernel's parameters take less than 32 KiB
MOST_GRAPHS = 128  # for one module on one queue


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
        # A key that has been seen only once has no graph.
        self._graphs: WeakKeyDictionary[Module, LRUCache[Hashable, CudaGraph | None]] = WeakKeyDictionary()
        self._recording: list[Callable[[], None]] | None = None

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
        if self._recording is not None:
            self._recording.append(partial(self.launch, module, kernel, groups, threads, tuple(arguments)))
            return
        with self._context:
            if kernel == BLAS_MATMUL:
                self._blas.multiply(BlasMatmul(*map(int, arguments[: len(BlasMatmul._fields)])))
                return
            function = cast(CudaModule, module).function(kernel)
            struct.pack_into(f"{len(arguments)}q", self._arguments.data, 0, *arguments)
            shape = (groups, 1, 1, threads, 1, 1)
            call(cu.cuLaunchKernel, function, *shape, 0, self._stream, self._table_address, 0)

    def replay(self, key: Hashable, module: Module, enqueue: Callable[[], None]) -> None:
        if (graphs := self._graphs.get(module)) is None:
            graphs = self._graphs[module] = LRUCache(MOST_GRAPHS)
        if key not in graphs:  # this also loads kernels and starts cuBLAS, which a capture should not
            enqueue()
            graphs[key] = None
            return
        if graph := graphs[key]:
            self._enqueue(cu.cuGraphLaunch, graph.handle)
            return
        launch_all = self._record(enqueue)
        try:
            with self._context:
                graphs[key] = graph = CudaGraph(
                    self._context, self._stream, cast(CudaModule, module).code, launch_all
                )
        except DeviceError:  # another library spoils a capture by waiting for the device; a real fault recurs
            launch_all()
        else:
            self._enqueue(cu.cuGraphLaunch, graph.handle)

    def mark(self) -> GpuEvent:
        with self._context:
            return CudaMark(self._context, self._stream)

    @cached_property
    def _blas(self) -> Blas:
        return Blas(self._context, self._stream)

    def _record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """The same launches, as a function that may be called twice, which `enqueue` may not."""
        launches = self._recording = []
        try:
            enqueue()
        finally:
            self._recording = None

        def launch_all() -> None:
            for launch in launches:
                launch()

        return launch_all

    def _enqueue(self, function: Callable[..., Any], *arguments: object) -> None:
        with self._context:
            call(function, *arguments, self._stream)
