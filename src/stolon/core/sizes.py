"""Amounts of memory, as people write and read them."""

import re
from fractions import Fraction
from numbers import Integral

from stolon.core.errors import InputError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(ib|i|b)?|b|bytes?)?")


def parse_size(size: int | str, what: str) -> int:
    """`kB`, `MB` and `GB` are powers of 1000. `KiB`, `MiB`, `GiB` and a bare letter are powers of 1024."""
    nbytes = 0
    if isinstance(size, Integral | float) and not isinstance(size, bool) and size % 1 == 0:
        nbytes = int(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        number, prefix, suffix = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        if prefix or "." not in number:  # a bare 1.5 has lost its unit
            nbytes = int(Fraction(number) * (1000 if suffix == "b" else 1024) ** power)
    if nbytes <= 0:
        raise InputError(f"{what} is a number of bytes, or text such as '256MiB' or '1.5 GB', not {size!r}")
    return nbytes


def format_size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:,.1f} KiB"
