"""Checks that the trainer and its callbacks share."""

from numbers import Integral

from stolon.core.errors import InputError


def check_whole(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) < 2**63:
        raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)
