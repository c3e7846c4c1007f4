"""Protobuf's encoding, for going through a model's file without copying it."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx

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
