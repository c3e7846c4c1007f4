"""Traces a loss that is a NumPy function, through NumPy's own dispatch protocols.

The function runs once, on stand-ins for arrays, and its calls go onto a tape. The compiler replays that for
each variant of the model. A free size is a traced scalar like any other, so the tape holds for all of them.
"""

import hashlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partialmethod
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

import stolon.train
from stolon.core.dims import product
from stolon.core.dtypes import DType, is_float
from stolon.core.errors import InputError
from stolon.ir import ops
from stolon.ir.graph import Builder, Value
from stolon.ir.origin import Origin
from stolon.ir.primitive import Mismatch, Typed
from stolon.program.objective import Mean
from stolon.train.losses import arithmetic, arrangement, reductions
from stolon.train.losses.calls import call, computed_type

FUNCTIONS: dict[str, Callable[..., Any]] = arithmetic.FUNCTIONS | arrangement.FUNCTIONS | reductions.FUNCTIONS
_LIBRARIES = tuple(str(Path(module.__path__[0])) for module in (np, stolon))

_FREE_SIZE = (
    "this size is free, so it cannot become an int. Write np.diagonal(x) for x[np.arange(n), np.arange(n)], "
    "x.shape[0] for len(x), and np.ones_like(x) for np.ones(x.shape); or pass like=x to np.arange, np.eye, "
    "np.ones or np.full"
)
_BRANCH = (
    "a branch cannot depend on a value or a free size. Choose with np.where(condition, a, b), "
    "and leave out assertions on shapes"
)
_NUMBER = "a traced value has no number yet. Keep it an array, and use np.log for math.log, and so on"
_ARRAY = (
    "a traced array has no values yet, so it cannot become an ordinary one. Join arrays with np.stack, "
    "index a constant as np.asarray(table, like=labels)[labels], and use NumPy's own functions"
)
_ASSIGNMENT = "an array that shares its memory cannot be changed. Write x = x + y, or use np.where"


class _Slot(NamedTuple):
    """A value, by its place among the inputs and the results so far."""

    number: int


class _Call(NamedTuple):
    function: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    line: str


@dataclass(frozen=True)
class TracedLoss:
    name: str
    digest: str
    real: DType  # of all its floats
    reads: tuple[tuple[bool, str], ...]  # its inputs: whether each is an output, and its name
    calls: Sequence[_Call] = field(repr=False)
    result: _Slot
    outputs: tuple[str, ...]  # the names of those that `mean` is given
    batch: tuple[str, ...]

    def mean(self, outputs: Sequence[Value], batch: Sequence[Value]) -> Mean:
        builder, values = outputs[0].builder, dict[int, Value]()
        for number, (is_output, name) in enumerate(self.reads):
            x = outputs[self.outputs.index(name)] if is_output else batch[self.batch.index(name)]
            values[~number] = ops.cast(x, computed_type(x.dtype, self.real))
        for step in self.calls:
            try:
                results = _replay(step, builder, values, self.real)
            except Mismatch as error:
                raise InputError(f"the loss, at {step.line}: {error}") from error
            values |= enumerate(results, len(values) - len(self.reads))
        return Mean(ops.reshape(values[self.result.number], ()), 1)


def trace(
    function: Callable[..., Any],
    outputs: Mapping[str, Callable[[], Typed]],
    batch: Mapping[str, Callable[[], Typed]],
    real: DType,
    feeds: Sequence[str],
) -> TracedLoss:
    """Each name comes with a function that gives its type. `feeds` are the model's, which lead a batch."""
    tape = _Tape(real)
    try:
        result = function(_Arrays(tape, outputs, is_output=True), _Arrays(tape, batch, is_output=False))
    except Exception as error:
        if tape.refusal is None or error is tape.refusal:
            raise
        raise tape.refusal from error  # NumPy puts errors of its own in place of some
    name = function_name(function)
    if not isinstance(result, TracedArray) or not any(is_output for is_output, _ in tape.reads):
        raise InputError(f"the loss {name} must return a number that depends on the outputs, not {result!r}")
    if product(result.value.shape) != 1 or not is_float(result.dtype):
        raise InputError(f"the loss {name} must return one float, such as an np.mean, not {result.value}")
    calls = repr(_mapped(tape.calls, _content)).encode()
    read = tuple(name for is_output, name in tape.reads if is_output)
    targets = (name for is_output, name in tape.reads if not is_output and name not in feeds)
    digest, reads = hashlib.sha256(calls).hexdigest(), tuple(tape.reads)
    return TracedLoss(name, digest, real, reads, tape.calls, result.slot, read, (*feeds, *targets))


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


class _Tape:
    """It also builds each call's result, to know its type."""

    def __init__(self, real: DType) -> None:
        self.real, self.builder = real, Builder()
        self.reads: list[tuple[bool, str]] = []
        self.calls: list[_Call] = []
        self.values: dict[int, Value] = {}  # the inputs have negative numbers
        self.refusal: InputError | None = None

    def read(self, is_output: bool, name: str, type_: Typed) -> "TracedArray":
        slot = _Slot(~len(self.reads))
        self.reads.append((is_output, name))
        self.values[slot.number] = self.builder.input(computed_type(type_.dtype, self.real), type_.shape)
        return TracedArray(self, slot)

    def record(self, function: str, *arguments: Any, **keywords: Any) -> Any:
        if function not in FUNCTIONS:
            self.refuse(f"{function} cannot be traced. Spell it out in arithmetic, np.where and reductions")
        step = _Call(function, _mapped(arguments, _frozen), _mapped(keywords, _frozen), _users_line()[0])
        try:
            results = _replay(step, self.builder, self.values, self.real)
        except Mismatch as error:
            self.refuse(str(error))
        self.calls.append(step)
        first = len(self.values) - len(self.reads)
        self.values |= enumerate(results, first)
        arrays = [TracedArray(self, _Slot(first + i)) for i in range(len(results))]
        if arrangement.may_be_view(function, step.arguments, step.keywords, self._is_array):
            for array in filter(lambda x: isinstance(x, TracedArray), (*arrays, *arguments[:1])):
                array.shares_memory = True
        return arrays if function == "split" else arrays[0]

    def _is_array(self, index: Any) -> bool:
        return bool(self.values[index.number].rank if isinstance(index, _Slot) else np.ndim(index))

    def refuse(self, reason: str) -> NoReturn:
        place, source = _users_line()
        self.refusal = InputError(f"the loss, at {place}: {reason}" + f"\n    {source}" * bool(source))
        raise self.refusal


class _Arrays(Mapping[str, "TracedArray"]):
    """Only those that the loss reads become its inputs."""

    def __init__(self, tape: _Tape, types: Mapping[str, Callable[[], Typed]], *, is_output: bool) -> None:
        self._tape, self._types, self._is_output = tape, types, is_output
        self._arrays: dict[str, TracedArray] = {}

    def __getitem__(self, name: str) -> "TracedArray":
        if name not in self._types:
            holder = "the model has no output" if self._is_output else "the batch has no array"
            self._tape.refuse(f"{holder} {name!r}, but only {list(self._types)[:8]}")
        if name not in self._arrays:
            self._arrays[name] = self._tape.read(self._is_output, name, self._types[name]())
        return self._arrays[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._types else default

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)


class TracedArray(NDArrayOperatorsMixin):
    def __init__(self, tape: _Tape, slot: _Slot) -> None:
        self._tape, self.slot, self.shares_memory = tape, slot, False

    @property
    def value(self) -> Value:
        return self._tape.values[self.slot.number]

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        fixed = [n if isinstance(n, int) else None for n in self.value.shape]
        traced = [self._tape.record("size_of", self, axis, n) for axis, n in enumerate(fixed)]
        return tuple(free if n is None else n for n, free in zip(fixed, traced, strict=True))

    @property
    def size(self) -> Any:
        return product(self.shape)

    @property
    def T(self) -> Any:
        return self._tape.record("transpose", self)

    @property
    def mT(self) -> Any:
        return self._tape.record("swapaxes", self, -1, -2)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        (out,) = keywords.pop("out", (None,))
        result = self._tape.record(name, *inputs, **keywords)
        if out is None or np.ndim(out) == 0:  # `+=` makes a new scalar
            return result
        if not isinstance(out, TracedArray) or out.shares_memory:
            self._tape.refuse(_ASSIGNMENT)
        out.slot = self._tape.record("full_like", out, result).slot
        return out

    def __array_function__(self, function: Callable[..., Any], _: object, given: Any, keywords: Any) -> Any:
        if function in (np.shape, np.ndim, np.size):
            if (axis := keywords.get("axis", (*given, None)[1])) is None:
                return getattr(self, function.__name__)
            return product(self.shape[i] for i in np.ravel(axis))
        if function in (np.linalg.trace, np.linalg.diagonal):  # their namesakes take the first two axes
            keywords = keywords | {"axis1": -2, "axis2": -1}
        return self._tape.record(function.__name__, *given, **keywords)

    def __getattr__(self, name: str) -> Any:
        """An array's methods are NumPy's functions of the same names."""
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("item", "tolist"):
            self._tape.refuse(_NUMBER)
        if not callable(getattr(np.ndarray, name, None)):
            self._tape.refuse(f"a traced array has no attribute {name!r}")
        return lambda *given, **keywords: self._tape.record(name, self, *given, **keywords)

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        return self._tape.record("reshape", self, shape[0] if len(shape) == 1 else shape, **keywords)

    def transpose(self, *axes: Any) -> Any:
        return self._tape.record("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, key: Any) -> Any:
        return self._tape.record("getitem", self, key)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a scalar has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter([self[i] for i in range(len(self))])

    def __repr__(self) -> str:
        return f"a traced {self.value}"

    def _refuse(self, reason: str, *_: Any, **__: Any) -> NoReturn:
        self._tape.refuse(_FREE_SIZE if self.value.op == "sizes" and reason != _BRANCH else reason)

    __bool__ = partialmethod(_refuse, _BRANCH)
    __index__ = __int__ = __float__ = partialmethod(_refuse, _NUMBER)
    __array__ = partialmethod(_refuse, _ARRAY)
    __setitem__ = partialmethod(_refuse, "a traced array cannot be assigned to. Use np.where")


def _replay(step: _Call, builder: Builder, values: Mapping[int, Value], real: DType) -> Sequence[Value]:
    builder.enter(Origin(step.line, "loss"), "loss")
    given = _mapped((step.arguments, step.keywords), lambda x: values[x.number] if type(x) is _Slot else x)
    results = call(step.function, FUNCTIONS[step.function], builder, real, *given)
    return [results] if isinstance(results, Value) else results


def _mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(tree, slice):
        return slice(*_mapped((tree.start, tree.stop, tree.step), function))
    if isinstance(tree, dict):
        return {key: _mapped(x, function) for key, x in tree.items()}
    if isinstance(tree, list | tuple) and type(tree) is not _Slot:
        return (list if isinstance(tree, list) else tuple)(_mapped(x, function) for x in tree)
    return function(tree)


def _frozen(x: Any) -> Any:
    if isinstance(x, TracedArray):
        return x.slot
    if isinstance(x, np.generic):
        return x.item()
    return np.array(x) if hasattr(x, "__array__") and not isinstance(x, type) else x


def _content(x: Any) -> Any:
    return (x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()) if isinstance(x, np.ndarray) else x


def _users_line() -> tuple[str, str | None]:
    """Where the innermost call from outside NumPy and Stolon is, and its source."""
    frame = next(x for x in reversed(traceback.extract_stack()) if not x.filename.startswith(_LIBRARIES))
    return f"{Path(frame.filename).name}, line {frame.lineno}", frame.line
