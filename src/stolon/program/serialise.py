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
    known: dict[Expr, list[int]] = {}  # a few large expressions recur in every launch

    def encode(item: Any) -> Any:
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, Expr) and item in known:
            return known[item]
        if isinstance(item, bytes):
            record = ["bytes", base64.b64encode(item).decode()]
        elif isinstance(item, np.dtype):
            record = ["dtype", item.name]
        elif isinstance(item, dict):
            record = ["dict", *map(encode, item.items())]
        elif type(item).__name__ not in _MAKERS:  # or only the next process would find out
            raise TypeError(f"a program cannot hold the {type(item).__name__} {item!r}")
        elif dataclasses.is_dataclass(item):
            record = [type(item).__name__, *(encode(getattr(item, f.name)) for f in dataclasses.fields(item))]
        else:
            record = [type(item).__name__, *map(encode, item)]
        number = numbers.setdefault(repr(record), len(records))
        if number == len(records):
            records.append(record)
        if isinstance(item, Expr):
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
