"""Random operators. One with a seed goes through the same sequence after each load of the model.

As in ONNX Runtime, nodes with the same seed draw alike.
"""

import struct
from collections.abc import Sequence
from typing import Any

from stolon.core.dims import Shape
from stolon.core.dtypes import BOOL, F64, I64, DType
from stolon.frontend.model_file import dtype_of
from stolon.frontend.registry import Context, checked, operator
from stolon.ir import ops
from stolon.ir.counters import counter_of
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_ints

_FLOAT, _INT32 = 1, 6  # ONNX's numbers for these types


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(context: Context, *like: Any, low: float = 0.0, high: float = 1.0, **form: Any) -> Value:
    return _draw(context, "random_uniform", *_form(*like, **form), low=low, high=high)


@operator("RandomNormal", "RandomNormalLike")
def random_normal(context: Context, *like: Any, mean: float = 0.0, scale: float = 1.0, **form: Any) -> Value:
    return _draw(context, "random_normal", *_form(*like, **form), mean=mean, scale=scale)


@checked
def _form(
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
) -> tuple[DType, Shape, float | None]:
    if like is not None:
        return like.dtype if dtype is None else dtype_of(dtype), like.shape, seed
    expect(min(shape, default=0) >= 0, "a size is negative")
    return dtype_of(dtype or _FLOAT), tuple(shape), seed


@operator("Bernoulli")
def bernoulli(
    context: Context, chance: Value, *, dtype: int | None = None, seed: float | None = None
) -> Value:
    hit = _fractions(context, chance.shape, seed) < ops.cast(chance, F64)
    return ops.cast(hit, chance.dtype if dtype is None else dtype_of(dtype))


@operator("Multinomial")
def multinomial(
    context: Context, logits: Value, *, dtype: int = _INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    """A sample is the number of classes whose running total of chances a random fraction reaches."""
    expect(logits.rank == 2 and sample_size >= 0, f"cannot draw {sample_size} samples from {logits}")
    totals = ops.unsqueeze(ops.cumulate(ops.softmax(ops.cast(logits, F64), -1), "add", -1), 1)
    whole = ops.narrow(totals, -1, logits.shape[1] - 1, 1)  # rounding may leave it short of 1
    reached = totals <= _fractions(context, (logits.shape[0], sample_size, 1), seed) * whole
    return ops.cast(ops.reduce(ops.cast(reached, I64), "add", [-1], keepdims=False), dtype_of(dtype))


@operator("Dropout", since=12)
def dropout(
    context: Context,
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
) -> tuple[Value, Value]:
    if training is None or not read_ints(ops.reshape(training, ()))[0]:
        return x, ops.full(context.builder, x.shape, True, BOOL)
    ratio = context.builder.constant(0.5, F64) if ratio is None else ops.cast(ops.reshape(ratio, ()), F64)
    kept, wide = _fractions(context, x.shape, seed) >= ratio, ops.widen(x)
    scale = ops.where(kept, ops.cast(1 / (1 - ratio), wide.dtype), 0)
    return ops.cast(wide * scale, x.dtype), kept


@operator("Dropout")
def dropout_without_training(
    context: Context, x: Value, *, ratio: float = 0.5, is_test: int = 0, consumed_inputs: Sequence[int] = ()
) -> tuple[Value, Value]:
    """ONNX Runtime drops nothing here, whatever `is_test` says."""
    return x, ops.full(context.builder, x.shape, True, BOOL if context.opset >= 10 else x.dtype)


def _fractions(context: Context, shape: Shape, seed: float | None) -> Value:
    """In float64, where none rounds up to 1."""
    return _draw(context, "random_uniform", F64, shape, seed, low=0.0, high=1.0)


def _draw(
    context: Context, op: str, dtype: DType, shape: Shape, seed: float | None, **spread: float
) -> Value:
    if seed is None:
        word: tuple[int, ...] = ()
    else:  # a fraction is known by its bits, or every seed between 0 and 1 would be the same
        word = (int(seed) % 2**32,) if seed % 1 == 0 else struct.unpack("<I", struct.pack("<f", seed))
    builder = context.builder
    counter = context.counter or builder.constant(counter_of(0))
    attrs = {"shape": shape, "dtype": dtype, "seed": word, "name": builder.origin.name, **spread}
    return builder.host(op, [counter], [(dtype, shape)], **attrs)[0]
