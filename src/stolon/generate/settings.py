"""What a request may set, under Transformers' names."""

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

from stolon.core.errors import InputError, ModelError
from stolon.generate.folder import ModelFolder
from stolon.runtime.calls.feeds import suggestion

_Rule = tuple[Callable[[Any], bool], str, Callable[[Any], Any]]  # a test, the test in words, a conversion


@dataclass(frozen=True)
class GenerationSettings:
    max_new_tokens: int | None = None  # as many as there is room for
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    json_schema: dict[str, Any] | None = None
    seed: int | None = None
    timeout: float | None = None

    @classmethod
    def of(cls, folder: ModelFolder) -> Self:
        stated = folder.generation_config or folder.config  # older folders have only the second
        own = {name: stated.get(name) for name in _RULES if name not in _ONLY_FOR_REQUESTS}
        own |= {"stop": stated.get("stop_strings")} | ({} if stated.get("do_sample") else {"temperature": 0})
        try:
            return cls().updated(own)
        except InputError as error:
            raise ModelError(f"in the settings of {folder}, {error}") from error

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """None leaves a setting as it is."""
        given = {}
        for name, value in changes.items():
            if name not in _RULES:
                known = f"{suggestion(name, [*_RULES])}; the settings are {', '.join(_RULES)}"
                raise InputError(f"there is no setting {name!r}{known}")
            if value is not None:
                is_valid, expected, convert = _RULES[name]
                if isinstance(value, bool) or not is_valid(value):
                    raise InputError(f"{name} must be {expected}, not {reprlib.repr(value)}")
                given[name] = convert(value)
        return replace(self, **given)


def _is_number(value: Any, lowest: float, highest: float = 1e300) -> bool:
    return bool(isinstance(value, Real) and not value < lowest and value <= highest)


def _as_texts(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _are_texts(value: Any) -> bool:
    """Surrogates are refused, since no reply has one."""
    return all(isinstance(x, str) and x and x.encode(errors="ignore").decode() == x for x in _as_texts(value))


def _whole_number_from(least: int) -> _Rule:
    return lambda x: isinstance(x, Integral) and _is_number(x, least), f"a whole number from {least} up", int


_ONLY_FOR_REQUESTS = ("json_schema", "seed", "timeout")
_RULES: dict[str, _Rule] = {
    "max_new_tokens": _whole_number_from(1),
    "min_new_tokens": _whole_number_from(0),
    "temperature": (lambda x: _is_number(x, 0), "a number from 0 up", float),
    "top_k": _whole_number_from(0),
    "top_p": (lambda x: _is_number(x, 0, 1), "a number from 0 to 1", float),
    "repetition_penalty": (lambda x: _is_number(x, 1e-9, 1e9), "a number from 1e-9 to 1e9", float),
    "stop": (_are_texts, "a string that is not empty, or a list of them", _as_texts),
    "json_schema": (lambda x: isinstance(x, Mapping), "a dict", dict),
    "seed": (lambda x: isinstance(x, Integral), "a whole number", lambda x: int(x) % 2**64),
    "timeout": (lambda x: _is_number(x, 0) or x == math.inf, "a number of seconds from 0 up", float),
}
