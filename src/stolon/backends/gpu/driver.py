"""The device interface. Any method may be called from any thread, and a failure is a `DeviceError`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from stolon.backends.gpu.target import GpuTarget
from stolon.core.dtypes import Array


class DeviceAddress(int):
    """An address on a device, as a kernel's argument."""


class GpuEvent(Protocol):
    """A point in a queue."""

    def synchronize(self) -> None: ...
    def nanoseconds_since(self, earlier: "GpuEvent") -> int:
        """By the device's clock. Both are of one queue, and have passed."""


class Module(Protocol):
    """Loaded code, which is unloaded when it is collected."""


class Queue(Protocol):
    """Does its work in order, while the caller goes on. One thread uses it at a time."""

    def upload(self, destination: int, source: Array) -> None:
        """Host memory is contiguous bytes from `Driver.pinned`, and is left alone until a mark has passed."""

    def download(self, destination: Array, source: int) -> None: ...
    def copy(self, destination: int, source: int, nbytes: int) -> None: ...
    def zero(self, destination: int, nbytes: int) -> None: ...
    def launch(
        self, module: Module, kernel: str, groups: int, threads: int, arguments: Sequence[int]
    ) -> None:
        """See `abi`. The status and the launch's number are among `arguments`."""

    def replay(self, key: Hashable, module: Module, enqueue: Callable[[], None]) -> None:
        """`enqueue()`, or a recording of it. It only launches, and does the very same for an equal `key`."""

    def mark(self) -> GpuEvent:
        """All that came before it is on its way to the device."""


class Driver(Protocol):
    """Addresses are integers that add up as usual within one allocation, and are never 0."""

    name: str  # such as opencl:0
    description: str
    target: GpuTarget

    def allocate(self, nbytes: int, alignment: int, /) -> int:
        """Raises `MemoryError` if there is no room."""

    def free(self, address: int, /) -> None:
        """A finaliser may call this at any time. No queue has work pending on the memory."""

    def pinned(self, nbytes: int) -> Array:
        """Bytes on the host that the device can copy by itself. They are freed when they are collected."""

    def load(self, code: bytes) -> Module: ...
    def queue(self, priority: int) -> Queue:
        """A new one. A higher priority runs first, where the device has priorities."""
