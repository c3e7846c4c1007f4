"""Finds the weights inside a model's file, so that they are mapped: protobuf would copy them all."""

import numpy as np

from stolon.core.dtypes import U8, Array
from stolon.frontend.wire import GRAPH, INITIALIZER, RAW_DATA, fields, header
from stolon.storage.pieces import SMALL_BYTES, release


def split(model: memoryview) -> tuple[bytes | memoryview, dict[int, Array]]:
    """The model less the `raw_data` of its main graph's large initializers, and that by their position.

    What cannot be walked comes back whole, for protobuf to judge.
    """
    weights: dict[int, Array] = {}
    count = 0

    def lighter_graph(graph: memoryview) -> bytes:
        nonlocal count
        kept = bytearray()
        for field in fields(graph):
            if field.tag == INITIALIZER and len(field.content) >= SMALL_BYTES:
                parts = list(fields(field.content))
                if raw := [part.content for part in parts if part.tag == RAW_DATA]:
                    weights[count] = np.frombuffer(raw[-1], U8)  # of a repeated field, the last counts
                kept += _sized(INITIALIZER, b"".join(part.whole for part in parts if part.tag != RAW_DATA))
                release(np.frombuffer(field.whole, U8))
            else:
                kept += field.whole
            count += field.tag == INITIALIZER
        return _sized(GRAPH, kept)

    try:
        rest = b"".join(lighter_graph(x.content) if x.tag == GRAPH else x.whole for x in fields(model))
    except (LookupError, ValueError):
        return model, {}
    return rest, weights


def _sized(tag: int, content: bytes | bytearray) -> bytes:
    return header(tag, len(content)) + content
