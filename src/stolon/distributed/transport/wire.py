"""The format of what crosses an edge. docs/wire.md has the layout.

A message is a frame of headers, all for one step, and for some kinds a second frame.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from stolon.core.dtypes import U8, Array
from stolon.core.errors import InputError, ModelError, StolonError
from stolon.core.limits import MOST_AXES
from stolon.program.stages import OWNER, Edge

MAGIC, VERSION = b"STLN", 3
MOST_TENSOR_BYTES = 8 << 30
HEADER = struct.Struct(f"<4sBBBBIQQ4x{MOST_AXES}Q")
_FIELDS = struct.Struct(f"<4sBBBBIQQ{4 + 8 * MOST_AXES}s")  # the same, with the sizes left as bytes
_SIZES = [struct.Struct(f"<4x{rank}Q{8 * (MOST_AXES - rank)}x") for rank in range(MOST_AXES + 1)]

# A type's number is ONNX's. Those of fewer than 8 bits take a byte for each element, as in NumPy.
_TYPES = (
    *("no type", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "strings", "bool"),
    *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn"),
    *("float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn"),
    *("float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)


class EdgeError(StolonError):
    """A node broke the protocol, or the connection to it was lost. `peer` is that node, if it is known."""

    def __init__(self, message: str, peer: int | None = None) -> None:
        super().__init__(message)
        self.peer = peer


class MessageKind(IntEnum):
    TENSOR = 1  # it now lies in the step's block
    SKIP = 2  # the step failed or was cancelled upstream
    CREDIT = 3  # from the receiver: the step may be sent, into a block of that size. A frame says where
    REQUEST = 4  # the step needs a block of that size
    REFUSAL = 5  # from the receiver, in place of a credit: it has no such block, so skip the step
    PIECE = 6  # a frame of bytes, for that offset in the step's block
    GREETING = 7  # a frame for the other end of the link


_WITH_FRAME = (MessageKind.CREDIT, MessageKind.PIECE, MessageKind.GREETING)


class MessagePart(NamedTuple):
    """One edge's share of a message."""

    edge: Edge
    kind: int
    step: int
    nbytes: int
    shape: tuple[int, ...] = ()
    frame: memoryview = memoryview(b"")


def node_name(node: int) -> str:
    return "the owner" if node == OWNER else f"stage {node}"


def edge_name(edge: Edge) -> str:
    return (
        f"edge {edge.number} ({edge.name!r}, from {node_name(edge.source)} to {node_name(edge.destination)})"
    )


class Format:
    """What one edge may carry. It works out once whatever is the same for every step."""

    def __init__(self, edge: Edge) -> None:
        port = edge.port
        if port.is_boxed or port.dtype.name not in _TYPES:
            raise ModelError(
                f"{edge_name(edge)} would carry {port}, but only numeric tensors can cross stages"
            )
        self.edge, self.dtype, self.code = edge, port.dtype, _TYPES.index(port.dtype.name)
        self._rank = None if port.shape is None else len(port.shape)
        self._fixed = [(axis, size) for axis, size in enumerate(port.shape or ()) if isinstance(size, int)]
        self._last_shape: tuple[int, ...] | None = None  # that passed the checks
        is_static = len(self._fixed) == self._rank
        static_bytes = math.prod(size for _, size in self._fixed) * port.dtype.itemsize
        self.most_bytes = min(static_bytes, MOST_TENSOR_BYTES) if is_static else MOST_TENSOR_BYTES

    def signal(self, kind: MessageKind, step: int, nbytes: int = 0) -> bytes:
        """A header with no tensor."""
        return _FIELDS.pack(MAGIC, VERSION, kind, 0, 0, self.edge.number, step, nbytes, b"")

    def encode(self, step: int, array: Array, *, copy: bool = False) -> tuple[bytes, Array]:
        """The header, and the bytes, which are the array's own if they can be."""
        if array.dtype != self.dtype:
            raise InputError(f"{edge_name(self.edge)} carries {self.dtype}, not {array.dtype}")
        if array.shape != self._last_shape and (problem := self._problem_with(array.shape)):
            raise InputError(f"{edge_name(self.edge)} cannot carry {problem}")
        sizes = _SIZES[array.ndim].pack(*array.shape)
        fields = MessageKind.TENSOR, self.code, array.ndim, self.edge.number, step, array.nbytes
        dense = np.array(array, order="C", copy=copy or None)
        return _FIELDS.pack(MAGIC, VERSION, *fields, sizes), dense.reshape(-1).view(U8)

    def shape_from(self, code: int, rank: int, sizes: bytes, nbytes: int) -> tuple[int, ...]:
        if code != self.code:
            sent = _TYPES[code] if code < len(_TYPES) else f"the unknown type {code}"
            raise self.refusal(f"{sent}, where it carries {self.dtype}")
        if rank > MOST_AXES:
            raise self.refusal(f"{rank} axes, where the most is {MOST_AXES}")
        shape: tuple[int, ...] = _SIZES[rank].unpack(sizes)
        if _SIZES[rank].pack(*shape) != sizes:
            raise self.refusal("a header whose unused bytes are not zero")
        if shape != self._last_shape and (problem := self._problem_with(shape)):
            raise self.refusal(problem)
        if nbytes != math.prod(shape) * self.dtype.itemsize:
            raise self.refusal(f"a header that gives {nbytes} bytes for {self.dtype}{list(shape)}")
        return shape

    def refusal(self, what: str) -> EdgeError:
        return EdgeError(f"{edge_name(self.edge)} was sent {what}")

    def _problem_with(self, shape: tuple[int, ...]) -> str | None:
        if self._rank not in (None, len(shape)) or any(shape[axis] != size for axis, size in self._fixed):
            return f"the shape {list(shape)}, where it expects {self.edge.port}"
        # Even an empty array has strides, which must not overflow.
        elements = math.prod(shape) or math.prod(size or 1 for size in shape) >> 24
        if len(shape) > MOST_AXES or elements * self.dtype.itemsize > MOST_TENSOR_BYTES:
            return f"the shape {list(shape)}, which is over {MOST_TENSOR_BYTES >> 30} GiB or {MOST_AXES} axes"
        self._last_shape = shape
        return None


def parse(frames: Sequence[memoryview], formats: Mapping[int, Format]) -> list[MessagePart]:
    """Checks a whole message against the edges, by their numbers."""
    size = len(frames[0]) if frames else 0
    if size >= len(MAGIC) + 1:  # another version's header may have another size
        _check_version(bytes(frames[0][: len(MAGIC)]), frames[0][len(MAGIC)], formats)
    if not size or size % HEADER.size:
        raise _unreadable(f"{size} bytes of headers, where each takes {HEADER.size}", formats)
    parts: list[MessagePart] = []
    payloads = iter(frames[1:])
    for magic, version, kind, code, rank, number, step, nbytes, sizes in _FIELDS.iter_unpack(frames[0]):
        _check_version(magic, version, formats)
        if (form := formats.get(number)) is None:
            raise _unreadable(f"a message for edge {number}, which is not this node's", formats)
        if parts and step != parts[0].step:
            raise form.refusal(f"step {step} in a message for step {parts[0].step}")
        if kind == MessageKind.TENSOR:
            parts.append(
                MessagePart(form.edge, kind, step, nbytes, form.shape_from(code, rank, sizes, nbytes))
            )
        elif not 1 <= kind <= len(MessageKind):
            raise form.refusal(f"a message of the unknown kind {kind}")
        elif code or rank or any(sizes):
            raise form.refusal("a header whose unused bytes are not zero")
        elif kind not in _WITH_FRAME:
            parts.append(MessagePart(form.edge, kind, step, nbytes))
        elif (frame := next(payloads, None)) is None:
            raise form.refusal(f"a message of kind {kind} without its frame")
        else:
            parts.append(MessagePart(form.edge, kind, step, nbytes, (), frame))
    if next(payloads, None) is not None:
        raise formats[parts[-1].edge.number].refusal("more frames than the headers describe")
    return parts


def _check_version(magic: bytes, version: int, formats: Mapping[int, Format]) -> None:
    if magic != MAGIC:
        raise _unreadable(f"a header that starts with {magic!r}, not {MAGIC!r}", formats)
    if version != VERSION:
        remedy = "install the same Stolon on every machine"
        raise _unreadable(f"a header of version {version}, not {VERSION}: {remedy}", formats)


def _unreadable(what: str, formats: Mapping[int, Format]) -> EdgeError:
    """Such a message does not tell which of the node's edges it came by."""
    names = [edge_name(form.edge) for form in formats.values()] or ["a node with no edges"]
    others = f", or one of {len(names) - 1} more at the same socket," if len(names) > 1 else ""
    return EdgeError(f"{names[0]}{others} was sent {what}")
