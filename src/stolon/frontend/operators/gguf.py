"""DequantizePacked, for the GGUF formats that are linear. Each decoder takes `[blocks, bytes]`."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from stolon.core.dtypes import F16, F32, I8, U8, U16
from stolon.frontend.model_file import dtype_of
from stolon.frontend.registry import Unsupported, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("DequantizePacked", since=29)
def dequantize_packed(x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Value:
    if format not in _FORMATS:
        raise Unsupported(f"the format {format!r}")
    elements, size, decode = _FORMATS[format]
    expect(x.dtype == U8, f"the payload must be bytes, got {x}")
    expect(len(shape) > 0 and min(shape) >= 0, f"the shape cannot be {list(shape)}")
    expect(shape[-1] % elements == 0, f"the last size must be a multiple of {elements}")
    count = math.prod(shape) // elements
    x = ops.with_shape(x, (count * size,), "the payload does not match the shape")
    return ops.cast(ops.reshape(decode(ops.reshape(x, (count, size))), shape), dtype_of(output_dtype))


def _half(blocks: Value, start: int) -> Value:
    low, high = (ops.cast(ops.narrow(blocks, 1, start + i, 1), U16) for i in range(2))
    return ops.cast(blocks.builder.emit("bitcast", low | high * 256, dtype=F16), F32)


def _signed(blocks: Value, start: int, size: int) -> Value:
    return ops.cast(blocks.builder.emit("bitcast", ops.narrow(blocks, 1, start, size), dtype=I8), F32)


def _fields(blocks: Value, start: int, size: int, bits: int, run: int) -> Value:
    """The fields of `size` bytes. Each `run` of bytes gives its lowest fields first, and so on up."""
    runs = ops.reshape(ops.narrow(blocks, 1, start, size), (blocks.shape[0], size // run, run))
    planes = [ops.apply("shr", runs, shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return ops.reshape(ops.stack(planes, 2), (blocks.shape[0], size * len(planes)))


def _scaled(levels: Value, scales: Value, minima: Value | None = None) -> Value:
    """The levels fall into equal groups, one for each scale."""
    groups = ops.reshape(ops.cast(levels, F32), (*scales.shape, levels.shape[1] // scales.shape[1]))
    y = groups * ops.unsqueeze(scales, 2)
    return y if minima is None else y - ops.unsqueeze(minima, 2)


def _short(blocks: Value, *, bits: int, offset: bool) -> Value:
    start = 4 if offset else 2
    levels = _fields(blocks, start + 4 * (bits - 4), 16, 4, 16)
    if bits == 5:
        levels = levels + _fields(blocks, start, 4, 1, 1) * 16
    real, scale = ops.cast(levels, F32), _half(blocks, 0)
    return real * scale + _half(blocks, 2) if offset else (real - 2 ** (bits - 1)) * scale


def _q8(blocks: Value, *, start: int) -> Value:
    return _signed(blocks, start, 32) * _half(blocks, 0)


def _q2_k(blocks: Value) -> Value:
    scales, minima = ops.split(ops.cast(_fields(blocks, 0, 16, 4, 16), F32), 1, (16, 16))
    return _scaled(_fields(blocks, 16, 64, 2, 32), scales * _half(blocks, 80), minima * _half(blocks, 82))


def _q3_k(blocks: Value) -> Value:
    levels = _fields(blocks, 32, 64, 2, 32) + _fields(blocks, 0, 32, 1, 32) * 4
    scales = _fields(blocks, 96, 8, 4, 8) + _fields(blocks, 104, 4, 2, 4) * 16
    return _scaled(ops.cast(levels, F32) - 4, (ops.cast(scales, F32) - 32) * _half(blocks, 108))


def _q4_or_q5_k(blocks: Value, *, bits: int) -> Value:
    levels = _fields(blocks, 16 + 32 * (bits - 4), 128, 4, 32)
    if bits == 5:
        levels = levels + _fields(blocks, 16, 32, 1, 32) * 16

    def factors(which: int) -> Value:
        """Eight of six bits. The last four borrow the two bits that the first four leave in their bytes."""
        first = ops.narrow(blocks, 1, 4 + 4 * which, 4)
        last = ops.narrow(_fields(blocks, 12, 4, 4, 4), 1, 4 * which, 4) + ops.apply("shr", first, 6) * 16
        return ops.cast(ops.concat([first & 63, last], 1), F32) * _half(blocks, 2 * which)

    return _scaled(levels, factors(0), factors(1))


def _q6_k(blocks: Value) -> Value:
    levels = _fields(blocks, 0, 128, 4, 64) + _fields(blocks, 128, 64, 2, 32) * 16
    return _scaled(ops.cast(levels, F32) - 32, _signed(blocks, 192, 16) * _half(blocks, 208))


# The elements and the bytes of a block, and its decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[Value], Value]]] = {
    "gguf:q4_0": (32, 18, partial(_short, bits=4, offset=False)),
    "gguf:q4_1": (32, 20, partial(_short, bits=4, offset=True)),
    "gguf:q5_0": (32, 22, partial(_short, bits=5, offset=False)),
    "gguf:q5_1": (32, 24, partial(_short, bits=5, offset=True)),
    "gguf:q8_0": (32, 34, partial(_q8, start=2)),
    "gguf:q8_1": (32, 36, partial(_q8, start=4)),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_or_q5_k, bits=4)),
    "gguf:q5_k": (256, 176, partial(_q4_or_q5_k, bits=5)),
    "gguf:q6_k": (256, 210, _q6_k),
}
