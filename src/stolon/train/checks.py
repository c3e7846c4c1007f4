"""Checks on the arguments that trainers, optimizers and callbacks are given."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np

from stolon.core.dtypes import Array
from stolon.core.errors import InputError


def as_array(name: str, given: object) -> Array:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the batch's {name!r} is no array: {error}") from error


def check_globs(name: str, given: object) -> tuple[str, ...]:
    globs = [given] if isinstance(given, str) else given
    if not isinstance(globs, Sequence) or not globs or not all(isinstance(x, str) for x in globs):
        raise InputError(f"{name} is a list of one or more globs, not {given!r}")
    return tuple(globs)


def check_whole(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) < 2**63:
        raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def check_range(name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) < below:
        bound = "" if below == math.inf else f" and below {below}"
        raise InputError(f"{name} must be a number from 0 up{bound}, not {value!r}")
    return float(value)
