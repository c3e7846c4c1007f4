"""Holds a node to the annotations of the function that lowers it, so that the function can trust them."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

import numpy as np

from stolon.core.errors import ModelError
from stolon.frontend.containers import Boxed, Items
from stolon.frontend.subgraph import Subgraph
from stolon.ir.graph import Value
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


def checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Positional arguments are a node's inputs, and keywords are its attributes."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*inputs: _P.args, **attributes: _P.kwargs) -> _R:
        try:
            given = signature.bind(*inputs, **attributes).arguments
        except TypeError as error:  # a newer opset may have added it, or else the node is invalid
            raise Unsupported(_in_onnx_terms(str(error))) from None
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
        return function(*inputs, **attributes)

    return call


def _fits(value: object, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if kind is UnionType:
        return any(_fits(value, option) for option in get_args(annotation))
    if kind in (Sequence, tuple):
        element = get_args(annotation)[0]
        return isinstance(value, tuple | list) and all(_fits(x, element) for x in value)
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


def _in_onnx_terms(complaint: str) -> str:
    return (
        complaint.replace("keyword argument", "attribute")
        .replace("positional arguments", "inputs")
        .replace("argument", "input or attribute")
    )
