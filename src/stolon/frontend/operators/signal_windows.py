"""The weights of signal processing: windows in time, and mel filters in frequency."""

import math
from collections.abc import Sequence

from stolon.core.dtypes import F64
from stolon.frontend.model_file import dtype_of
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.reading import read_dim


@operator("HannWindow", since=17)
def hann_window(size: Value, **form: int) -> Value:
    return _cosine_sum(size, (0.5, -0.5), **form)


@operator("HammingWindow", since=17)
def equiripple_hamming_window(size: Value, **form: int) -> Value:
    return _cosine_sum(size, (25 / 46, -21 / 46), **form)


@operator("HammingWindow", since=29)
def hamming_window(size: Value, *, alpha: float = 0.54, beta: float = 0.46, **form: int) -> Value:
    return _cosine_sum(size, (alpha, -beta), **form)


@operator("BlackmanWindow", since=17)
def blackman_window(size: Value, **form: int) -> Value:
    return _cosine_sum(size, (0.42, -0.5, 0.08), **form)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """A column for each mel bin: a triangle whose corners lie on whole frequency bins."""
    builder, count, length = mel_bins.builder, read_dim(mel_bins), read_dim(dft_length)
    rate, lowest, highest = (ops.reshape(ops.cast(v, F64), ()) for v in (sample_rate, lowest, highest))
    low, high = (ops.apply("log1p", hertz / 700) for hertz in (lowest, highest))  # mels, but for a factor
    mels = low + ops.cast(ops.iota(builder, count + 2), F64) * (high - low) / (count + 2)
    corners = ops.apply("floor", ops.apply("expm1", mels) * 700 * (length + 1) / rate)
    left, peak, right = (ops.narrow(corners, 0, first, count) for first in range(3))
    bins = ops.cast(ops.iota(builder, length // 2 + 1, 0, 2), F64)
    slopes = ops.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return ops.cast(ops.where(ops.equal(bins, peak), 1, ops.maximum(slopes, 0)), dtype_of(output_datatype))


def _cosine_sum(
    size: Value, coefficients: Sequence[float], periodic: int = 1, output_datatype: int = 1
) -> Value:
    length = read_dim(size)
    angles = ops.cast(ops.iota(size.builder, length), F64) * math.tau / (length if periodic else length - 1)
    window = size.builder.value(coefficients[0], F64)
    for harmonic, coefficient in enumerate(coefficients[1:], 1):
        window = window + ops.apply("cos", angles * harmonic) * coefficient
    return ops.cast(window, dtype_of(output_datatype))
