"""Signal processing: Fourier transforms, windows in time, and mel filters in frequency.

A transform is a matmul with a constant matrix, and each length is compiled apart. Signals are
`[..., samples, parts]`: one part if they are real, and two if they are complex.
"""

import math
from collections.abc import Sequence

import numpy as np

from stolon.core.dims import product
from stolon.core.dtypes import F64, Array
from stolon.frontend.model_file import dtype_of
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_dim, read_int

LONGEST_DIRECT = 512  # a longer transform is made of shorter ones
LONGEST = 1 << 25  # whose constants take a gigabyte
# The weights of each window's cosines.
_WINDOWS = {"Hann": (0.5, -0.5), "Hamming": (25 / 46, -21 / 46), "Blackman": (0.42, -0.5, 0.08)}


@operator("DFT", since=17)
def dft(
    context: Context,
    x: Value,
    dft_length: Value | None = None,
    axis_input: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    if context.opset >= 20:
        axis = -2 if axis_input is None else read_int(axis_input)
    axis = ops.axis_of(axis, x.rank)
    expect(axis < x.rank - 1, "the last axis holds the real and imaginary parts, and cannot be transformed")
    signal = ops.move_axis(ops.widen(x), axis, -2)
    given = x.builder.assume.concrete(signal.shape[-2])
    length = (
        read_int(dft_length) if dft_length is not None else 2 * (given - 1) if inverse and onesided else given
    )
    half = length // 2 + 1
    if not inverse:
        y = _transform(signal, length, half if onesided else length, -1)
    elif not onesided:
        y = _transform(signal, length, length, 1) / length
    else:
        # Every bin but the constant and the alternating one also stands for its mirror image.
        bins = np.arange(min(given, half))[:, None]
        copies = context.builder.constant(np.where((bins == 0) | (2 * bins == length), 1, 2), signal.dtype)
        y = _transform(ops.narrow(signal, -2, 0, len(bins)) * copies, length, length, 1)
        y = ops.narrow(y, -1, 0, 1) / length
    return ops.move_axis(ops.cast(y, x.dtype), -2, axis)


@operator("STFT", since=17)
def stft(
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    expect(x.rank in (2, 3), f"the signal must be [batch, samples, parts], got {x}")
    builder, signal = x.builder, ops.widen(x if x.rank == 3 else ops.unsqueeze(x, 2))
    if frame_length is not None:
        length = read_int(frame_length)
    else:
        length = x.builder.assume.concrete(x.shape[1] if window is None else product(window.shape))
    step = read_int(frame_step)
    expect(
        step > 0 and length > 0, f"the step and the frame length must be positive, got {step} and {length}"
    )
    starts = ops.iota(builder, (x.shape[1] - length) // step + 1, 0, 2) * step
    frames = ops.gather(signal, starts + ops.iota(builder, length), axis=1)
    if window is not None:
        frames = frames * ops.reshape(ops.widen(window), (length, 1))
    return ops.cast(_transform(frames, length, length // 2 + 1 if onesided else length, -1), x.dtype)


def _transform(x: Value, length: int, bins: int, sign: int) -> Value:
    """For each k below `bins`, the sum of `x[n] * exp(sign * 2πi * n * k / length)` over n below `length`."""
    *batch, given, parts = x.shape
    given, parts = x.builder.assume.concrete(given), x.builder.assume.concrete(parts)
    expect(parts in (1, 2), f"the last axis must hold one part or two, got {x}")
    expect(0 < length <= LONGEST, f"the length of a transform must be from 1 to {LONGEST:,}, got {length}")
    given = min(given, length)
    x = ops.reshape(ops.narrow(x, -2, 0, given), (*batch, given, parts))
    if length <= LONGEST_DIRECT:
        roots = _roots(np.outer(np.arange(given), np.arange(bins)), length, sign)
        matrix = _as_real(roots)[:, :, :parts].swapaxes(1, 2).reshape(given * parts, bins * 2)
        y = ops.matmul(ops.reshape(x, (*batch, given * parts)), x.builder.constant(matrix, x.dtype))
        return ops.reshape(y, (*batch, bins, 2))
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if factor == 1:
        return _chirp_transform(x, given, length, bins, sign)
    x = ops.pad(x, [*[(0, 0)] * len(batch), (0, length - given), (0, 0)])
    return ops.narrow(_factored_transform(x, factor, length // factor, sign), -2, 0, bins)


def _factored_transform(x: Value, rows: int, columns: int, sign: int) -> Value:
    """Cooley and Tukey's: lay the signal out as a table, and transform down it and then across it."""
    *batch, length, parts = x.shape
    table = ops.reshape(x, (*batch, rows, columns, parts))
    table = _transform(ops.move_axis(table, -2, -3), rows, rows, sign)
    table = _times(table, _roots(np.outer(np.arange(columns), np.arange(rows)), rows * columns, sign))
    table = _transform(ops.move_axis(table, -2, -3), columns, columns, sign)
    return ops.reshape(ops.move_axis(table, -2, -3), (*batch, length, 2))


def _chirp_transform(x: Value, given: int, length: int, bins: int, sign: int) -> Value:
    """Bluestein's, for a prime length: as 2nk = n² + k² - (k - n)², the transform is a convolution."""
    size = 1 << (2 * length).bit_length()
    lags = np.arange(size)
    chirp = _roots(np.minimum(lags, size - lags) ** 2, 2 * length, sign)
    spectrum = _times(_transform(_times(x, chirp[:given]), size, size, -1), np.fft.fft(chirp.conj()) / size)
    return _times(_transform(spectrum, size, bins, 1), chirp[:bins])


def _roots(powers: Array, order: int, sign: int) -> Array:
    """Powers of a root of unity. Rounding makes those that lie on an axis exact."""
    return np.asarray(np.exp(sign * 2j * np.pi * (powers % order) / order).round(15))


def _as_real(factors: Array) -> Array:
    """For each complex factor, the 2 by 2 matrix by which a row of parts is multiplied."""
    real, imaginary = factors.real, factors.imag
    return np.stack([real, imaginary, -imaginary, real], -1).reshape(*factors.shape, 2, 2)


def _times(x: Value, factors: Array) -> Value:
    matrices = _as_real(factors)
    y = ops.narrow(x, -1, 0, 1) * x.builder.constant(matrices[..., 0, :], x.dtype)
    if x.shape[-1] == 1:
        return y
    return y + ops.narrow(x, -1, 1, 1) * x.builder.constant(matrices[..., 1, :], x.dtype)


@operator("HannWindow", "HammingWindow", "BlackmanWindow", since=17)
def cosine_window(context: Context, size: Value, **form: int) -> Value:
    return _cosine_sum(size, _WINDOWS[context.op_type.removesuffix("Window")], **form)


@operator("HammingWindow", since=29)
def hamming_window(size: Value, *, alpha: float = 0.54, beta: float = 0.46, **form: int) -> Value:
    return _cosine_sum(size, (alpha, -beta), **form)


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
