"""Checks what the caller feeds a model, and makes it dense."""

import difflib
import itertools
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from stolon.backends.gpu.device import GpuArray
from stolon.core.boxes import box
from stolon.core.dtypes import OBJECT, Array, DType, is_float
from stolon.core.errors import InputError
from stolon.core.ports import Port, Signature
from stolon.ir.counters import counter_of
from stolon.runtime.calls.tensor import Tensor, memory_of

_DENSE = 0x101  # NumPy's flags for C order and for alignment

Feeds: TypeAlias = Mapping[str, Any]

# Dense arrays in a program's order, and the names of the initializers that some of them override.
Fed: TypeAlias = tuple[list[Array], tuple[str, ...]]


class Feeder:
    def __init__(self, signature: Signature, uses_gpus: bool = False) -> None:
        self._signature, self._uses_gpus = signature, uses_gpus
        self._required, self._runs = {port.name for port in signature.inputs}, itertools.count()

    def next_inputs(self, feeds: Mapping[str, Any]) -> Fed:
        """The inputs of the next run."""
        fed = self.check(feeds)
        return self.count(fed) if self._signature.counter else fed

    def count(self, fed: Fed) -> Fed:
        """Adds the run's place in the sequence of the seeded random operators, if there are any."""
        return ([*fed[0], counter_of(next(self._runs))], fed[1]) if self._signature.counter else fed

    def check(self, feeds: Mapping[str, Any]) -> Fed:
        """Checks names and types. Shapes are checked when they are first seen, by `check_fed_shapes`."""
        ports: Sequence[Port] = self._signature.inputs
        overridden: tuple[str, ...] = ()
        if type(feeds) is not dict or feeds.keys() != self._required:
            feeds = {name: feed for name, feed in _mapping(feeds).items() if feed is not None}
            ports, overridden = ports_for(self._signature, feeds)
        arrays = []
        for port in ports:
            feed: Any = feeds.get(port.name)
            if port.containers:
                feed = boxed(port, feed)
            elif (
                type(feed) is not np.ndarray
                or feed.dtype is not port.dtype
                or feed.flags.num & _DENSE != _DENSE
                or feed.dtype is OBJECT
            ):
                feed = self._dense(port, feed)
            arrays.append(feed.reshape(()) if port.shape == () and is_scalar_for(port, feed.shape) else feed)
        return arrays, overridden

    def _dense(self, port: Port, feed: Any) -> Any:
        """What lies on a GPU stays there, if the model can read it."""
        if feed is None:
            raise InputError(f"input {port.name!r} should be {port}, but is None; it cannot be left out")
        memory = memory_of(feed, may_borrow=self._uses_gpus)
        stays = self._uses_gpus and isinstance(memory, GpuArray) and memory.dtype == port.dtype
        return memory if stays else dense_array(port, memory)

    def tensors(self, feeds: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: feed for name, feed in _mapping(feeds).items() if isinstance(feed, Tensor)}

    def stand_ins(self, shapes: Mapping[str, Sequence[int]]) -> Fed:
        """Arrays of these shapes that take no memory. A free size that is not given is 1."""
        given = {name: _as_shape(name, shape) for name, shape in shapes.items()}
        ports, overridden = ports_for(self._signature, self._required | given.keys())
        given |= {port.name: () for port in ports if is_scalar_for(port, given.get(port.name, ()))}
        described = [port for port in ports if port.name in given]
        check_shapes(described, (given[port.name] for port in described))
        named = {
            name: size
            for port in described
            for name, size in zip(port.shape or (), given[port.name], strict=False)
        }

        def stand_in(port: Port) -> Array:
            assumed = (
                size if isinstance(size, int) else named.get(size or "", 1) for size in port.shape or ()
            )
            shape = given.get(port.name, tuple(assumed))
            try:
                return box([]) if port.is_boxed else np.broadcast_to(np.zeros((), port.dtype), shape)
            except ValueError as error:
                raise _wrong_shape(port, shape, str(error)) from error

        return [stand_in(port) for port in self._signature.fed(overridden)], overridden


def is_scalar_for(port: Port, shape: tuple[int, ...]) -> bool:
    """Whether this is an array of one element in place of a scalar, which ONNX Runtime allows too."""
    return port.shape == () and set(shape) == {1}


def _as_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape))
    except TypeError as error:
        given = reprlib.repr(shape)
        raise InputError(f"the shape of {name!r} is a tuple such as (1, 128), not {given}") from error


def _mapping(feeds: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds are a dict from input names to arrays, not {type(feeds).__name__}")
    return feeds


def check_fed_shapes(signature: Signature, arrays: Sequence[Array], overridden: tuple[str, ...]) -> None:
    check_shapes(signature.fed(overridden)[: len(arrays)], (array.shape for array in arrays))


def ports_for(signature: Signature, names: Iterable[str]) -> tuple[list[Port], tuple[str, ...]]:
    """The ports that these names feed, in a program's order, and the initializers among them."""
    names = list(names)
    known = [port.name for port in (*signature.inputs, *signature.overridable)]
    listed = ", ".join(f"{port.name!r}: {port}" for port in signature.inputs[:8]) or "nothing"
    listed += f", and {len(signature.inputs) - 8} more" if len(signature.inputs) > 8 else ""
    for name in names:
        if name not in known:
            raise InputError(f"there is no input {name!r}{suggestion(name, known)}; the model takes {listed}")
    for port in signature.inputs:
        if port.name not in names and "optional" not in port.containers[:1]:
            raise InputError(f"input {port.name!r} is missing; the model takes {listed}")
    overridden = [port for port in signature.overridable if port.name in names]
    return [*signature.inputs, *overridden], tuple(port.name for port in overridden)


def suggestion(name: object, known: list[str]) -> str:
    return "".join(f" (did you mean {close!r}?)" for close in difflib.get_close_matches(str(name), known, 1))


def boxed(port: Port, feed: Any) -> Array:
    """The feed of an input that is no plain tensor: a list for a sequence, a dict for a map, or None."""

    def checked(item: Any, containers: tuple[str, ...]) -> Any:
        if not containers:
            return dense_array(port, item)
        if containers[0] == "optional":
            return None if item is None else checked(item, containers[1:])
        if containers[0] == "sequence" and isinstance(item, list | tuple):
            return [checked(element, containers[1:]) for element in item]
        if containers[0] == "map" and isinstance(item, Mapping):
            return dict(item)
        wanted = "a dict" if containers[0] == "map" else "a list"
        raise InputError(f"input {port.name!r} is a {port}, so it takes {wanted}, not {type(item).__name__}")

    content = checked(feed, port.containers)
    if isinstance(content, np.ndarray):
        content = content.reshape(()) if is_scalar_for(port, content.shape) else content
        check_shapes([replace(port, containers=())], [content.shape])
    return box(content)


def dense_array(port: Port, feed: Any) -> Array:
    """An array keeps its type. Python's numbers and lists take the input's, if they fit it."""
    try:
        array = np.asarray(feed)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {port.name!r} should be {port}, but is no array: {error}") from error
    if port.dtype == OBJECT:
        return _strings(port, feed, array)
    if isinstance(feed, list | tuple | int | float) and not isinstance(feed, np.generic):
        if fits := array.size == 0 or _is_of_kind(port.dtype, array):
            array = converted(port.name, array, port.dtype)
    else:
        fits = array.dtype.newbyteorder("=") == port.dtype
    if not fits:
        got = f"{array.dtype}{list(array.shape)}"
        raise InputError(f"input {port.name!r} should be {port}, but is {got}; convert it to {port.dtype}")
    return np.require(array, port.dtype, ("C", "A", "E"))


def _strings(port: Port, feed: Any, array: Array) -> Array:
    """NumPy would make text of a list's NaN, which is how a table marks a missing string."""
    strings = np.require(feed if isinstance(feed, list | tuple) else array, OBJECT, ("C", "A", "E"))
    for item in strings.flat:
        if not isinstance(item, str):
            raise InputError(f"input {port.name!r} takes strings, but holds {reprlib.repr(item)}")
    return strings


def converted(name: str, numbers: Array, dtype: DType) -> Array:
    """An input's numbers in another type. Floats may round, but no value may overflow."""
    if numbers.dtype == dtype or not numbers.size:
        return numbers.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        result = numbers.astype(dtype)
    lost = np.isfinite(numbers) & ~np.isfinite(result) if _rounds(dtype) else result != numbers
    if lost.any():
        raise InputError(f"input {name!r} should be {dtype}, which cannot hold its value {numbers[lost][0]}")
    return result


def check_shapes(ports: Iterable[Port], shapes: Iterable[tuple[int, ...]]) -> None:
    for port, shape in zip(ports, shapes, strict=True):
        if port.shape is None or port.containers:
            continue
        if len(shape) != len(port.shape):
            raise _wrong_shape(port, shape, f"rank {len(shape)} instead of {len(port.shape)}")
        for axis, (size, wanted) in enumerate(zip(shape, port.shape, strict=True)):
            if size < 0 or (isinstance(wanted, int) and size != wanted):
                raise _wrong_shape(port, shape, f"axis {axis} has size {size} instead of {wanted}")


def _wrong_shape(port: Port, shape: tuple[int, ...], detail: str) -> InputError:
    return InputError(f"input {port.name!r} should be {port}, but has the shape {list(shape)}: {detail}")


def _is_of_kind(dtype: DType, numbers: Array) -> bool:
    """Whole numbers suit any number type, but fractions no integer."""
    kind = numbers.dtype.kind
    return kind in "biu" or kind == dtype.kind or (kind == "f" and _rounds(dtype))


def _rounds(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"
