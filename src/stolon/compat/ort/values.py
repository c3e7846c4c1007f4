"""`OrtValue`."""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from stolon.backends.arrays import assign
from stolon.backends.cpu.device import Device
from stolon.backends.discovery import device
from stolon.compat.ort.element_types import element_dtype, type_text
from stolon.core.dtypes import Array, DType
from stolon.core.errors import InputError
from stolon.core.ports import Port
from stolon.program.program import CPU
from stolon.runtime.calls.tensor import Tensor, tensor


class OrtValue:
    """An array, a tensor on a GPU, or whatever else a run gave for the output `port`."""

    def __init__(self, content: Any, port: Port | None = None) -> None:
        self._content, self._port = content, port

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = CPU, device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """On the CPU it shares a dense array's memory."""
        if not isinstance(array, np.ndarray):
            raise InputError(f"an OrtValue is made of a NumPy array, not a {type(array).__name__}")
        element_dtype(array.dtype)
        return cls(moved(np.asarray(array, order="C"), device_at(device_type, device_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, array: Array, /, onnx_element_type: int) -> Self:
        """The array's bits, seen as that type."""
        dense, dtype = cls.ortvalue_from_numpy(array).numpy(), element_dtype(onnx_element_type)
        if dense.itemsize != dtype.itemsize:
            raise InputError(f"an array of {dense.dtype} cannot be seen as {dtype}, which has another size")
        return cls(dense.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = CPU, device_id: int = 0
    ) -> Self:
        zeros = np.zeros(checked_shape(shape), element_dtype(element_type))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Shares the memory of a capsule, or of whatever gives one."""
        source: Any = data if hasattr(data, "__dlpack__") else SimpleNamespace(__dlpack__=lambda **_: data)
        try:
            array = np.from_dlpack(source)
        except (BufferError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot make an OrtValue of this {type(data).__name__}: {error}") from error
        if not array.flags.c_contiguous:
            raise InputError("an OrtValue can share only the memory of a contiguous tensor")
        return cls(array)

    def numpy(self) -> Array:
        """On the CPU it is no copy."""
        return np.asarray(self._tensor())

    def update_inplace(self, data: "Array | OrtValue") -> None:
        old, new = self._tensor(), np.asarray(data)
        if (new.dtype, new.size) != (old.dtype, math.prod(old.shape)):
            raise InputError(
                f"{old.dtype}{list(old.shape)} cannot be updated with {new.dtype}{list(new.shape)}"
            )
        assign(old._settled() if isinstance(old, Tensor) else old, new.reshape(old.shape))

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        return type_text(self._port if self._port and self._port.is_boxed else Port("", self._dtype(), None))

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype  # a warm start does without onnx

        return int(np_dtype_to_tensor_dtype(self._dtype()))

    def data_ptr(self) -> int:
        held = self._tensor()
        return int(held._memory.address if isinstance(held, Tensor) else held.ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._dtype().itemsize

    def device_name(self) -> str:
        return self._content.device.name.partition(":")[0] if isinstance(self._content, Tensor) else CPU

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray | Tensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and not (self._port and self._port.key)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self._tensor(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._tensor().__dlpack_device__()

    def _dtype(self) -> DType:
        return self._tensor().dtype

    def _tensor(self) -> Array | Tensor:
        if not isinstance(self._content, np.ndarray | Tensor):
            raise InputError(
                f"this OrtValue holds {self.data_type() if self.has_value() else 'nothing'}, not a tensor"
            )
        return self._content


def device_at(device_type: str, device_id: int) -> Device:
    return device(CPU if device_type == CPU else f"{device_type}:{device_id}")


def moved(content: Any, home: Device) -> Any:
    """As an `OrtValue` holds it on that device. Sequences and strings stay on the CPU."""
    if not isinstance(content, np.ndarray | Tensor) or content.dtype.hasobject:
        return content
    if home.name == CPU:
        return np.asarray(content)
    return content if isinstance(content, Tensor) and content.device is home else tensor(content, home)


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(size.__index__() for size in shape)
    except (AttributeError, TypeError):
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise InputError(f"a shape is a list of sizes from 0 up, not {shape!r}")
    return sizes


def plain_feeds(feeds: Mapping[str, Any]) -> Mapping[str, Any]:
    """With what only onnxruntime takes made into what Stolon takes."""
    return {name: _plain(name, feed) for name, feed in feeds.items()} if isinstance(feeds, dict) else feeds


def _plain(name: str, feed: Any) -> Any:
    if isinstance(feed, OrtValue):
        return feed._content
    if not isinstance(feed, np.ndarray) or feed.dtype.type not in (np.bytes_, np.void) or feed.dtype.names:
        return feed
    try:
        return np.array([item.decode() for item in feed.ravel().tolist()], object).reshape(feed.shape)
    except UnicodeDecodeError as error:
        raise InputError(f"input {name!r} holds bytes that are not UTF-8: {error}") from error
