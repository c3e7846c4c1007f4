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
        own = {name: stated.get(name) for name in _STATED_BY_FOLDERS}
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


_STATED_BY_FOLDERS = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
)
_COUNT = (lambda x: isinstance(x, Integral) and _is_number(x, 0), "a whole number from 0 up", int)
# For each setting: a test, the test in words, and a conversion.
_RULES: dict[str, tuple[Callable[[Any], bool], str, Callable[[Any], Any]]] = {
    "max_new_tokens": (
        lambda x: isinstance(x, Integral) and _is_number(x, 1),
        "a whole number from 1 up",
        int,
    ),
    "min_new_tokens": _COUNT,
    "temperature": (lambda x: _is_number(x, 0), "a number from 0 up", float),
    "top_k": _COUNT,
    "top_p": (lambda x: _is_number(x, 0, 1), "a number from 0 to 1", float),
    "repetition_penalty": (lambda x: _is_number(x, 1e-9, 1e9), "a number from 1e-9 to 1e9", float),
    "stop": (_are_texts, "a string that is not empty, or a list of them", _as_texts),
    "json_schema": (lambda x: isinstance(x, Mapping), "a dict", dict),
    "seed": (lambda x: isinstance(x, Integral), "a whole number", lambda x: int(x) % 2**64),
    "timeout": (lambda x: _is_number(x, 0) or x == math.inf, "a number of seconds from 0 up", float),
}
