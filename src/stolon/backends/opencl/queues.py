"""OpenCL's command queues and events."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import pyopencl as cl

from stolon.backends.gpu.driver import GpuEvent, Module
from stolon.backends.opencl.buffers import Buffers
from stolon.backends.opencl.calls import Calls
from stolon.backends.opencl.programs import OpenClProgram
from stolon.core.dtypes import Array

QUEUE_PRIORITY_KHR = 0x1096  # from cl_ext.h; pyopencl has no names for these
PRIORITY_HIGH, PRIORITY_MEDIUM, PRIORITY_LOW = 1, 2, 4


class OpenClMark:
    def __init__(self, event: cl.Event, calls: Calls) -> None:
        self._event = event
        self._calls = calls

    def synchronize(self) -> None:
        with self._calls:
            self._event.wait()

    def nanoseconds_since(self, earlier: GpuEvent) -> int:
        with self._calls:
            return self._event.profile.end - cast(OpenClMark, earlier)._event.profile.end


class OpenClQueue:
    def __init__(self, context: cl.Context, priority: int, buffers: Buffers, calls: Calls) -> None:
        self._queue = cl.CommandQueue(context, properties=_properties(context.devices[0], priority))
        self._buffers = buffers
        self._calls = calls
        self._transfers: deque[cl.Event] = deque()

    def upload(self, destination: int, source: Array) -> None:
        if source.nbytes:
            buffer, offset = self._buffers.locate(destination)
            with self._calls, self._buffers.in_turn(self._queue, [destination]):
                self._keep(cl.enqueue_copy(self._queue, buffer, source, dst_offset=offset, is_blocking=False))

    def download(self, destination: Array, source: int) -> None:
        if destination.nbytes:
            buffer, offset = self._buffers.locate(source)
            with self._calls, self._buffers.in_turn(self._queue, [source]):
                self._keep(
                    cl.enqueue_copy(self._queue, destination, buffer, src_offset=offset, is_blocking=False)
                )

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            target, write_at = self._buffers.locate(destination)
            origin, read_at = self._buffers.locate(source)
            with self._calls, self._buffers.in_turn(self._queue, [destination, source]):
                cl.enqueue_copy(
                    self._queue, target, origin, byte_count=nbytes, dst_offset=write_at, src_offset=read_at
                )

    def zero(self, destination: int, nbytes: int) -> None:
        if nbytes:
            buffer, offset = self._buffers.locate(destination)
            with self._calls, self._buffers.in_turn(self._queue, [destination]):
                cl.enqueue_fill_buffer(self._queue, buffer, b"\0", offset, nbytes)

    def launch(
        self, module: Module, kernel: str, groups: int, threads: int, arguments: Sequence[int]
    ) -> None:
        if groups:
            with self._calls:
                cast(OpenClProgram, module).enqueue(self._queue, kernel, groups, threads, arguments)

    def replay(self, key: Hashable, module: Module, enqueue: Callable[[], None]) -> None:
        enqueue()

    def mark(self) -> GpuEvent:
        with self._calls:
            self._forget_ended_transfers()
            event = cl.enqueue_marker(self._queue)
            self._queue.flush()
        return OpenClMark(event, self._calls)

    def _keep(self, transfer: cl.Event) -> None:
        """pyopencl waits for a transfer when its event is collected."""
        self._forget_ended_transfers()
        self._transfers.append(transfer)

    def _forget_ended_transfers(self) -> None:
        while self._transfers and _has_ended(self._transfers[0]):
            self._transfers.popleft().wait()


def _has_ended(event: cl.Event) -> bool:
    return event.command_execution_status <= cl.command_execution_status.COMPLETE  # an error is negative


def _properties(device: cl.Device, priority: int) -> Any:
    profiling = cl.command_queue_properties.PROFILING_ENABLE
    if "cl_khr_priority_hints" not in device.extensions or device.platform.version.startswith("OpenCL 1."):
        return profiling  # a list of properties takes OpenCL 2
    hint = PRIORITY_HIGH if priority > 0 else PRIORITY_LOW if priority < 0 else PRIORITY_MEDIUM
    return [cl.queue_properties.PROPERTIES, profiling, QUEUE_PRIORITY_KHR, hint]
