"""Arrays that live on a device."""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, cast

import numpy as np

from stolon.backends.arrays import AnyArray, assign, copies
from stolon.backends.cpu.device import Device, cpu
from stolon.backends.cpu.streams import Event, Stream
from stolon.backends.cuda import dlpack
from stolon.backends.discovery import DeviceLike
from stolon.backends.discovery import device as find_device
from stolon.backends.gpu.device import Gpu, GpuArray
from stolon.core.dtypes import Array, DType
from stolon.core.errors import InputError
from stolon.system.interrupts import deferred


class Tensor:
    """Made by `stolon.tensor`, or by a run with `on_device=True`. Reading it waits until it is written."""

    def __init__(self, memory: AnyArray, home: Device) -> None:
        self.device = home
        self._memory, self._last_write = memory, Event()
        self._uses: list[Event] = []  # the work on streams that has yet to read or write it

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._memory.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self._memory.dtype
        return dtype

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)} on {self.device})"

    def numpy(self) -> Array:
        """A copy on the host."""
        return np.array(self._settled())

    def to(self, device: DeviceLike, blocking: bool = True) -> "Tensor":
        """A copy on that device. If not `blocking`, its default stream makes the copy."""
        target, source = find_device(device), self._memory
        result = Tensor(target.empty(target.pool, self.shape, self.dtype, "a tensor"), target)
        places, nbytes = [result._memory, source], source.nbytes
        is_local = target is self.device

        def copy() -> None:
            start = time.perf_counter_ns()
            assign(*places)
            places.clear()  # so that whoever waited for the copy finds a dropped tensor's memory free
            if is_local and (trace := cpu().trace):
                trace.span("copy", f"copy to {target}", start, bytes=nbytes)

        if blocking:
            self._settled()
            copy()
        else:
            enqueue_in_order(target.default_stream, copy, [self], [result])
        return result

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self._settled(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        """It shares the CPU's memory and CUDA's. From OpenCL, or if asked, it gives a copy on the host."""
        own = self.__dlpack_device__()
        if own[0] == dlpack.CUDA and (options.get("dl_device") or own) == own:
            shared = self.to(self.device) if options.get("copy") else self
            return dlpack.export(shared._settled(), options.get("max_version"))
        if isinstance(self._memory, GpuArray) and options.get("copy") is False:
            raise BufferError(f"a tensor on {self.device} reaches the host only as a copy")
        return np.asarray(self._settled()).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self.device)

    def _settled(self) -> AnyArray:
        self._last_write.synchronize()
        return self._memory


@deferred()
def enqueue_in_order(
    stream: Stream, work: Callable[[], object], read: Collection[Tensor], written: Collection[Tensor]
) -> None:
    """A reader waits for the tensor's last writer, and a writer for all its users."""
    for tensor in read:
        stream.wait(tensor._last_write)
    for tensor in written:
        for event in tensor._uses.copy():
            stream.wait(event)
    done = stream.enqueue(work)
    for tensor in written:
        tensor._last_write = done
    for tensor in (*read, *written):
        tensor._uses.append(done)
        done.when_passed(partial(tensor._uses.remove, done))


def memory_of(given: Any, may_borrow: bool = True) -> Any:
    """A tensor's, once it is written, or another library's on a CUDA device.

    Anything else stays as it is, and so does what cannot be borrowed, since NumPy may still take that.
    """
    if isinstance(given, Tensor):
        return given._settled()
    if not (may_borrow and hasattr(given, "__dlpack_device__")):
        return given
    try:
        kind, index = given.__dlpack_device__()
        return dlpack.borrow(given, cast(Gpu, find_device(f"cuda:{index}"))) if kind == dlpack.CUDA else given
    except InputError:
        raise
    except Exception:  # the other library's own, or a `DeviceError`
        return given


def tensor(array: Any, device: DeviceLike = "cpu") -> Tensor:
    """A copy, on the device, of an array or of anything that speaks DLPack."""
    if isinstance(array, Tensor):
        return array.to(device)
    if isinstance(array := memory_of(array), GpuArray):
        return Tensor(array, array.gpu).to(device)
    foreign = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
    try:
        host = np.from_dlpack(array) if foreign else np.asarray(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot make a tensor of this {type(array).__name__}: {error}") from error
    if host.dtype.kind in "OUST":
        raise InputError(f"a tensor holds numbers, not {host.dtype}")
    home = find_device(device)
    native = host.astype(host.dtype.newbyteorder("="), copy=False)
    start, (memory,) = time.perf_counter_ns(), copies(home, home.pool, [native], "a tensor")
    if trace := home.trace:  # a GPU has none, and a copy to one shows by itself
        trace.span("copy", f"copy to {home}", start, bytes=memory.nbytes)
    return Tensor(memory, home)
