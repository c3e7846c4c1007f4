"""Protobuf's encoding, for finding the weights inside a model's file: protobuf would copy them all."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx

from stolon.core.dtypes import U8, Array
from stolon.storage.pieces import SMALL_BYTES, release

_VARINT, SIZED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}
GRAPH, INITIALIZER, RAW_DATA = (
    number << 3 | SIZED
    for number in (
        onnx.ModelProto.GRAPH_FIELD_NUMBER,
        onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
        onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
    )
)


class Field(NamedTuple):
    tag: int
    whole: memoryview
    content: memoryview


def fields(message: memoryview) -> Iterator[Field]:
    end = 0
    while (start := end) < len(message):
        tag, at = _varint(message, start)
        if tag & 7 == SIZED:
            length, at = _varint(message, at)
            end = at + length
        else:
            end = _varint(message, at)[1] if tag & 7 == _VARINT else at + _FIXED_BYTES[tag & 7]
        if end > len(message) or tag < 8:
            raise ValueError("a field is cut off, or has no number")
        yield Field(tag, message[start:end], message[at:end])


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """A number, and where it ends."""
    number = 0
    for index in range(10):
        byte = data[at + index]
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, at + index + 1
    raise ValueError("a number is too long")


def header(tag: int, length: int) -> bytes:
    """What comes before a field's content. The tag must fit in one byte."""
    head = [tag]
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length])


def split_weights(model: memoryview) -> tuple[bytes | memoryview, dict[int, Array]]:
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
