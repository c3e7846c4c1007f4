"""Programs as JSON. Only the types listed here can come out of it.

msgspec would add 13 ms to a warm start of 300, to save at most 4 in parsing. Nor does it store shared
expressions once, and its JSON loses infinity, and its MessagePack refuses integers beyond 64 bits.
"""

import base64
import dataclasses
import json
from typing import Any

import numpy as np

from stolon.core.dims import Call, Expr, Symbol
from stolon.core.dtypes import dtype_named
from stolon.core.guards import Guard
from stolon.core.ports import Metadata, Port, Signature
from stolon.ir.origin import Origin
from stolon.ir.vocabulary import Vocabulary
from stolon.ir.window import Window
from stolon.program import program

_RECORDS = [
    *(x for x in vars(program).values() if isinstance(x, type) and x.__module__ == program.__name__),
    *(Expr, Symbol, Call, Guard, Port, Metadata, Signature, Origin, Vocabulary, Window),
]
_PLAIN, _RECURRING = (int, float, str), (Expr, np.dtype)
_MAKERS: dict[str, Any] = {
    "bytes": base64.b64decode,
    "dtype": dtype_named,
    "dict": lambda *pairs: dict(pairs),
    "tuple": lambda *items: items,
} | {record.__name__: record for record in _RECORDS}


def dumps(value: Any) -> bytes:
    """A list of `[tag, *fields]` records. A field `[n]` refers to record n, so repeats are stored once."""
    records: list[list[Any]] = []
    numbers: dict[str, int] = {}
    known: dict[Expr | np.dtype[Any], list[int]] = {}  # a few of these recur in every launch

    def encode(item: Any) -> Any:
        if item is None or isinstance(item, _PLAIN):
            return item
        if (recurs := isinstance(item, _RECURRING)) and (reference := known.get(item)):
            return reference
        tag = type(item).__name__
        if isinstance(item, tuple) and tag in _MAKERS:
            record = [tag, *map(encode, item)]
        elif isinstance(item, bytes):
            record = ["bytes", base64.b64encode(item).decode()]
        elif isinstance(item, np.dtype):
            record = ["dtype", item.name]
        elif isinstance(item, dict):
            record = ["dict", *map(encode, item.items())]
        elif tag in _MAKERS:
            record = [tag, *(encode(getattr(item, field.name)) for field in dataclasses.fields(item))]
        else:  # or only the next process would find out
            raise TypeError(f"a program cannot hold the {tag} {item!r}")
        number = numbers.setdefault(repr(record), len(records))
        if number == len(records):
            records.append(record)
        if recurs:
            known[item] = [number]
        return [number]

    encode(value)
    return json.dumps(records, separators=(",", ":")).encode()


def loads(data: bytes) -> Any:
    decoded: list[Any] = []
    for tag, *fields in json.loads(data):
        decoded.append(
            _MAKERS[tag](*[decoded[field[0]] if type(field) is list else field for field in fields])
        )
    return decoded[-1]
