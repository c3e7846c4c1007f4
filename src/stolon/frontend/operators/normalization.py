"""Normalisations. Each is written plainly, which is the form that fuses into one kernel."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from stolon.core.dims import Dim, product
from stolon.core.dtypes import F32, DType
from stolon.frontend.model_file import dtype_of
from stolon.frontend.operators.reductions import lp_norm
from stolon.frontend.operators.sliding import per_channel
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.window import Window

FEW_NEIGHBOURS = 16  # are added as slices. A pool over channels fills only one lane of each vector


def moments(x: Value, axes: Iterable[int]) -> tuple[Value, Value]:
    """The mean and the variance. Subtracting before squaring keeps a large mean from eating the digits."""
    axes = tuple(axes)
    mean = ops.mean(x, axes)
    return mean, ops.mean((x - mean) * (x - mean), axes)


def batch_moments(x: Value, rank: int, dtype: DType) -> Value:
    """Rows of counts, means and variances, for a BatchNormalization whose statistics have this rank."""
    axes = [0, *range(1 + rank, x.rank)]
    mean, variance = moments(ops.widen(x), axes)
    count = ops.full(x.builder, mean.shape, product(x.shape[axis] for axis in axes), dtype)
    return ops.stack(
        [ops.reshape(ops.cast(y, dtype), (product(y.shape),)) for y in (count, mean, variance)], 0
    )


def _stashed(statistic: Value, stash_type: int) -> Value:
    """Some converters write 0, which is no type."""
    return ops.cast(statistic, dtype_of(stash_type) if stash_type else F32)


@operator("LayerNormalization")  # standard from opset 17, and in ONNX Runtime from the first
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Sequence[Value]:
    wide = ops.widen(x)
    mean, variance = moments(wide, range(ops.axis_of(axis, x.rank), x.rank))
    inverse = 1 / ops.sqrt(variance + epsilon)
    y = ops.cast(_affine((wide - mean) * inverse, scale, bias), x.dtype)
    return y, _stashed(mean, stash_type), _stashed(inverse, stash_type)


@operator("SimplifiedLayerNormalization")  # where exporters put it, though it is not standard
@operator("SimplifiedLayerNormalization", domain="com.microsoft")
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Sequence[Value]:
    """The result, in the type of `scale`, and the inverse root mean square."""
    wide = ops.widen(x)
    inverse = 1 / ops.sqrt(ops.mean(wide * wide, range(ops.axis_of(axis, x.rank), x.rank)) + epsilon)
    return ops.cast(_affine(wide * inverse, scale, None), scale.dtype), _stashed(inverse, stash_type)


@operator("RMSNormalization", since=23)
def rms_normalization(x: Value, scale: Value, *, stash_type: int = 1, **options: Any) -> Value:
    return simplified_layer_normalization(x, scale, **options)[0]


@operator("BatchNormalization", since=7)
def batch_normalization(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Sequence[Value]:
    wide = ops.widen(ops.unsqueeze(x, 1) if x.rank == 1 else x)
    stored = mean
    scale, bias, mean, variance = (
        ops.cast(per_channel(given, wide, "a parameter") if spatial else given, wide.dtype)
        for given in (scale, bias, mean, variance)
    )
    statistics: list[Value] = []
    # Before opset 14, asking for the statistics is what selects training.
    if training_mode or (context.opset < 14 and any(context.wanted[1:])):
        old = mean, variance
        mean, variance = moments(wide, [0, *range(2, x.rank)] if spatial else [0])
        running = [a * momentum + b * (1 - momentum) for a, b in zip(old, (mean, variance), strict=True)]
        statistics = [
            ops.cast(ops.reshape(s, stored.shape), stored.dtype) for s in (*running, mean, variance)
        ]
    factor = scale / ops.sqrt(variance + epsilon)
    y = (wide - mean) * factor + bias if statistics else wide * factor + (bias - mean * factor)
    return ops.cast(ops.reshape(y, x.shape), x.dtype), *statistics


@operator("InstanceNormalization", since=6)
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    scale, bias = per_channel(scale, x, "the scale"), per_channel(bias, x, "the bias")
    # PyTorch exports a group norm as this operator between two reshapes.
    source = x.node.inputs[0] if x.op == "reshape" and x.rank > 2 else x
    if source.rank > 2 and source.shape[0] == x.shape[0] and _holds_groups(source.shape[1], x.shape[1]):
        scale, bias = (ops.reshape(p, (x.shape[1], 1)) for p in (scale, bias))
        return ops.reshape(_group_norm(source, scale, bias, epsilon), x.shape)
    wide = ops.widen(x)
    mean, variance = moments(wide, range(2, x.rank))
    return ops.cast(_affine((wide - mean) * (1 / ops.sqrt(variance + epsilon)), scale, bias), x.dtype)


def _holds_groups(channels: Dim, groups: Dim) -> bool:
    if not (isinstance(channels, int) and isinstance(groups, int)):
        return False
    return 0 < groups < channels and channels % groups == 0


@operator("GroupNormalization", since=18)
def group_normalization(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    expect(x.rank > 1 and num_groups > 0, f"cannot split the channels of {x} into {num_groups} groups")
    # Opset 21 went from one scale and bias for each group to one for each channel.
    shape = (num_groups, 1 if context.opset < 21 else x.shape[1] // num_groups)
    return _group_norm(x, ops.reshape(scale, shape), ops.reshape(bias, shape), epsilon)


def _group_norm(x: Value, scale: Value, bias: Value, epsilon: float) -> Value:
    """The parameters have a row for each group. Channels are summed one by one, so any layout will do."""
    wide, pixels = ops.widen(x), range(2, x.rank)
    grouped = (x.shape[0], scale.shape[0], x.shape[1] // scale.shape[0])

    def group_mean(value: Value) -> Value:
        return ops.mean(ops.reshape(ops.mean(value, pixels), grouped), [2])

    def by_channel(value: Value) -> Value:
        spread = ops.broadcast_to(ops.cast(value, wide.dtype), grouped)
        return ops.reshape(spread, (*x.shape[:2], *(1 for _ in pixels)))

    mean = by_channel(group_mean(wide))
    deviation = ops.sqrt(group_mean((wide - mean) * (wide - mean)) + epsilon)
    # Negated, this difference is not the one above, so neither is stored for the other's sake.
    y = by_channel(bias) - (mean - wide) * by_channel(ops.cast(scale, wide.dtype) / deviation)
    return ops.cast(y, x.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    mean, variance = moments(x, axes or range(x.rank))
    return (x - mean) / (ops.sqrt(variance) + epsilon)


@operator("MeanVarianceNormalization")
def experimental_mean_variance_normalization(
    x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    """As in ONNX Runtime, the statistics are those of the whole batch."""
    axes = [axis for axis in range(x.rank) if across_channels or axis != 1]
    return mean_variance_normalization(x, axes=axes) if normalize_variance else x - ops.mean(x, axes)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    expect(p in (1, 2), f"p must be 1 or 2, got {p}")
    norm = lp_norm(x, p, [axis])
    # Selecting after the division would leave 0 / 0 in the gradient.
    return x / ops.where(ops.equal(norm, 0), float("inf"), norm)


@operator("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    expect(x.rank > 1, f"{x} has no channel axis")
    energy = _sum_across_channels(x * x, size) * (alpha / size) + bias
    if beta == 0.75:  # nearly always, and two roots are far cheaper than a power
        return x / (ops.sqrt(energy) * ops.sqrt(ops.sqrt(energy)))
    return x * ops.apply("pow", energy, -beta)


def _sum_across_channels(x: Value, size: int) -> Value:
    pads = (((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 2))
    if 0 < size <= FEW_NEIGHBOURS:
        padded = ops.pad(x, [(0, 0), *pads])
        return reduce(Value.__add__, (ops.narrow(padded, 1, start, x.shape[1]) for start in range(size)))
    ones = (1,) * (x.rank - 1)
    return ops.squeeze(ops.pool(ops.unsqueeze(x, 1), "add", Window((size, *ones[1:]), ones, ones, pads)), 1)


def _affine(x: Value, scale: Value, bias: Value | None) -> Value:
    """`x * scale + bias`. Both must broadcast to `x`."""
    y = x * x.builder.conform(ops.cast(scale, x.dtype), x.shape)
    return y if bias is None else y + x.builder.conform(ops.cast(bias, x.dtype), x.shape)
