"""How an ONNX operator is declared: a function over values, whose annotations each node is held to."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

import numpy as np

from stolon.core.dtypes import Array, DType
from stolon.core.errors import ModelError
from stolon.core.memo import Memo
from stolon.frontend.containers import Boxed, Items
from stolon.frontend.subgraph import Subgraph
from stolon.ir.graph import Builder, Value
from stolon.ir.primitive import Mismatch

_P = ParamSpec("_P")
_R = TypeVar("_R")

_NOUNS: dict[object, str] = {
    int: "an integer",
    float: "a float",
    str: "a string",
    NoneType: "absent",
    Subgraph: "a graph",
    **dict.fromkeys((Value, np.ndarray), "a tensor"),
    **dict.fromkeys((Items, Boxed), "a sequence"),
}


class Unsupported(Exception):
    """An operator does not cover this valid node, so it goes to the standard's body or the fallback."""


@dataclass(frozen=True)
class Numbers:
    """A list as protobuf holds it. An operator gets a tuple, or an array if it is among `**tables: Array`."""

    items: Sequence[float]
    dtype: DType


@dataclass(frozen=True)
class Context:
    """What an operator may need beside its inputs and attributes."""

    builder: Builder
    op_type: str
    opset: int  # of the operator's own domain
    wanted: tuple[bool, ...]  # for each output, whether it has a name
    counter: Value | None = None  # of the random operators, if the program has one

    @property
    def output_count(self) -> int:
        return len(self.wanted)

    def lower_standard(self, op_type: str, opset: int, /, *inputs: Value, **attributes: Any) -> Value:
        """Apply the standard operator of that name, which has one result."""
        lowering: Callable[..., Value] | None = find("", op_type, opset)
        if lowering is None:
            raise Mismatch(f"opset {opset} has no {op_type}")
        return lowering(replace(self, op_type=op_type, opset=opset), *inputs, **attributes)


Lowering = Callable[..., Any]

# (domain, operator) -> the first opset that it serves -> lowering. Filled on import, and constant after.
OPERATORS: dict[tuple[str, str], dict[int, Lowering]] = {}


def operator(*names: str, since: int = 1, domain: str = "") -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Declare the meaning of operators from opset `since` up to the next declaration.

    The function takes a `Context` if it needs one, then the inputs (None for one that is left out), then the
    attributes by keyword, in snake case. It returns a value or a sequence of them. It is `checked`, also
    when another operator calls it.
    """

    def register(function: Callable[_P, _R]) -> Callable[_P, _R]:
        call: Lowering = checked(inspect.unwrap(function))

        def without_context(_: Context, /, *inputs: Any, **attributes: Any) -> Any:
            return call(*inputs, **attributes)

        takes_context = Context in function.__annotations__.values()
        for name in names:
            assert since not in OPERATORS.setdefault((domain, name), {}), f"{name} is declared twice"
            OPERATORS[domain, name][since] = call if takes_context else without_context
        return call

    return register


def find(domain: str, name: str, opset: int) -> Lowering | None:
    versions = OPERATORS.get((domain, name), {})
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else versions[since]


def checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Positional arguments are a node's inputs, and keywords are its attributes."""
    signature = inspect.signature(function)
    takes_arrays = any(
        x.kind is x.VAR_KEYWORD and x.annotation is Array for x in signature.parameters.values()
    )

    accepted: Memo[object, None] = Memo(64)

    @wraps(function)
    def call(*inputs: _P.args, **attributes: _P.kwargs) -> _R:
        for name, value in attributes.items():
            if isinstance(value, Numbers):
                is_array = takes_arrays and name not in signature.parameters
                attributes[name] = np.asarray(value.items, value.dtype) if is_array else tuple(value.items[:])
        kinds = tuple(map(_kind, inputs)), *((name, _kind(value)) for name, value in attributes.items())
        accepted.get(kinds, lambda: _check(signature, inputs, attributes))
        return function(*inputs, **attributes)

    return call


def _kind(value: object) -> object:
    """All of a value that `_fits` looks at."""
    if not isinstance(value, tuple | list):
        return type(value)
    types = frozenset(map(type, value))  # a forest's lists are too long for a call on each item
    is_nested = any(issubclass(x, tuple | list) for x in types)
    return type(value), frozenset(map(_kind, value)) if is_nested else types


def _check(signature: inspect.Signature, inputs: Sequence[object], attributes: dict[str, Any]) -> None:
    try:
        given = signature.bind(*inputs, **attributes).arguments
    except TypeError as error:  # a newer opset may have added it, or else the node is invalid
        complaint = str(error).replace("keyword argument", "attribute")
        complaint = complaint.replace("positional arguments", "inputs")
        raise Unsupported(complaint.replace("argument", "input or attribute")) from None
    for name, argument in given.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            continue  # whoever they are passed on to knows their types
        for value in argument if parameter.kind is parameter.VAR_POSITIONAL else [argument]:
            if not _fits(value, parameter.annotation):
                fault = f"must be {_noun(parameter.annotation)}, but is {_noun_of(value)}"
                if name in attributes:
                    raise ModelError(f"the attribute {name!r} {fault}")
                raise Mismatch(f"the input {name!r} {fault}")


def _fits(value: object, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if kind is UnionType:
        return any(_fits(value, option) for option in get_args(annotation))
    if kind in (Sequence, tuple):
        element = get_args(annotation)[0]
        return isinstance(value, tuple | list | range) and all(_fits(x, element) for x in value)
    return kind in (Any, inspect.Parameter.empty) or isinstance(value, int | float if kind is float else kind)


def _noun(annotation: Any) -> str:
    kind = get_origin(annotation) or annotation
    if kind is UnionType:
        return _noun(get_args(annotation)[0])
    if kind in (Sequence, tuple):
        return _list_of(get_args(annotation)[0])
    return _NOUNS.get(kind, "something else")


def _noun_of(value: object) -> str:
    if isinstance(value, tuple):
        return _list_of(type(value[0])) if value else "an empty list"
    return _noun(type(value))


def _list_of(element: Any) -> str:
    return f"a list of {_noun(element).split()[-1]}s"
