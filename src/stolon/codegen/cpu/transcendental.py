"""Vectorised float32 functions, within a few units in the last place. NaN and infinity keep their meaning.

The coefficients are minimax fits of relative error, lowest power first.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import cast

import numpy as np
from numpy.polynomial.polynomial import polyfit

from stolon.codegen.builder.values import Reg, fma, larger, operation, select, smaller
from stolon.core.dtypes import F32, F64, I32, I64, U32, DType

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first times an exponent is exact
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits, and no NaN traps


def exp(x: Reg) -> Reg:
    vanishes = x < -104.0  # kept out of the arithmetic, where an underflow would be slow
    return select(vanishes, 0.0, _bounded_exp(select(vanishes, 0.0, x)))


def softmax_exp(x: Reg, lowest: float = -87.33) -> Reg:
    """exp for x <= 0. It is 0 below `lowest`, and so never a subnormal number, which would be slow."""
    inside = x if _is_avx512(x) else larger(x, lowest)  # there the lanes that are not selected cost nothing
    exponent = fma(inside, 1 / math.log(2), ROUNDER) - ROUNDER
    reduced = fma(exponent, -math.log(2), inside)  # this errs far less than the rounding of x did
    series = _polynomial(reduced, [1, 0.9999997, 0.49999148, 0.16667637, 0.04189809, 0.008290319])
    return select(x < lowest, 0.0, _scale(series, exponent, normal=True))


def softmax_shift(highest: Reg) -> Reg:
    """What softmax subtracts from its scores. Every one may be masked."""
    return select(highest > -math.inf, highest, 0.0)


def _bounded_exp(x: Reg) -> Reg:
    """Of an `x` that is bounded below. It is split as r + n ln 2, with n whole and r small."""
    x = smaller(x, 89.0)
    exponent = fma(x, 1 / math.log(2), ROUNDER) - ROUNDER
    reduced = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, x))
    series = _polynomial(reduced, [1, 1, 0.5, 0.16666518, 0.041666206, 0.008368902, 0.0013950508])
    return _scale(series, exponent)


def _scale(x: Reg, exponent: Reg, *, normal: bool = False) -> Reg:
    """x * 2**exponent. `normal` promises that the power is a normal number."""
    if _is_avx512(x):
        return x.function.call(
            "llvm.x86.avx512.mask.scalef.ps.512", [x, exponent, x, "i16 -1", "i32 4"], F32, 16
        )
    whole = (exponent + ROUNDER).view(I32) - 0x4B400000
    if normal:
        return x * ((whole + 127) << 23).view(F32)
    half = whole >> 1
    return x * ((half + 127) << 23).view(F32) * ((whole - half + 127) << 23).view(F32)


def sigmoid(x: Reg) -> Reg:
    return 1.0 / (_bounded_exp(larger(-x, -32.0)) + 1.0)  # beside 1, the rest is nothing


def erf(x: Reg) -> Reg:
    """Away from 0 it is 1 - 2**p(x), so that GELU's 1 + erf(x) keeps what digits it can."""
    if _is_avx512(x):
        return _erf_by_pieces(x)
    size = smaller(abs(x), 4.0)
    odd = [0.12837915, -0.37612507, 0.11281955, -0.026771288, 0.004999608, -0.00060218346]
    near = fma(size, _polynomial(size * size, odd), size)
    tail = [-0.0007614609, -1.6247939, -0.92300546, -0.14645664, 0.030286886, -0.003917942, 0.00023179343]
    power = _polynomial(size, tail)
    whole = power + ROUNDER - ROUNDER
    series = _polynomial(power - whole, [1, 0.693147, 0.24022242, 0.055507347, 0.009671519, 0.0013264295])
    return operation("copysign", select(size < 0.92, near, 1.0 - _scale(series, whole, normal=True)), x)


def _erf_by_pieces(x: Reg) -> Reg:
    """A quartic around each multiple of 1/8. Two registers hold one coefficient of all 32."""
    f, rounder, size = x.function, ROUNDER / 8, smaller(abs(x), 31 / 8)
    marked = size + rounder
    offset, piece = size - (marked - rounder), marked.view(I32)
    halves = ([f.vector(half, F32) for half in (row[:16], row[16:])] for row in reversed(_erf_pieces()))
    total, *others = (f.call("llvm.x86.avx512.vpermi2var.ps.512", [a, piece, b], F32, 16) for a, b in halves)
    for coefficient in others:
        total = fma(total, offset, coefficient)
    return operation("copysign", total, x)


@cache
def _erf_pieces() -> list[list[float]]:
    """[power][piece]. The first piece is x times a cubic, so that it stays accurate near 0. The last is 1."""
    nodes, values = np.cos(np.pi * (np.arange(32) + 0.5) / 32) / 16, np.vectorize(math.erf)
    near = (nodes + 1 / 16) / 2
    first = [0, *polyfit(near, values(near) / near, 3)]
    middle = [polyfit(nodes, values(nodes + piece / 8), 4) for piece in range(1, 31)]
    return cast("list[list[float]]", np.transpose([first, *middle, [1, 0, 0, 0, 0]]).tolist())


def _is_avx512(x: Reg) -> bool:
    return x.lanes == 16 and x.function.has("avx512f")


def tanh(x: Reg) -> Reg:
    """An odd rational function. Beyond 9 it grows like x, and is cut off at 1 in size."""
    above = [1, 0.1337972, 0.0034940368, 2.0583517e-05, 1.33191165e-08]
    below = [1, 0.46713036, 0.025871081, 0.00032830963, 7.762039e-07]
    square = smaller(x * x, 9.02**2)
    return larger(smaller(x * _polynomial(square, above) / _polynomial(square, below), 1.0), -1.0)


def log(x: Reg) -> Reg:
    subnormal = x < 2.0**-126
    shifted = select(subnormal, x * 2.0**24, x).view(I32) - 0x3F3504F3  # the mantissa is centred on 1
    exponent = (shifted >> 23).to(F32) - select(subnormal, x.like(24), 0.0)
    mantissa = ((shifted & 0x7FFFFF) + 0x3F3504F3).view(F32)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = s * _polynomial(s * s, [2, 0.66666776, 0.39977527, 0.29872152])
    regular = fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, series))
    special = select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), regular, special)


def _sine(name: str, phase: float, x: Reg) -> Reg:
    """sin(x + phase * pi). Whole multiples of pi come off in float64; huge arguments go to the C library."""
    wide, rounder = x.to(F64), 1.5 * 2**52
    marked = fma(wide, 1 / math.pi, phase) + rounder
    turns = marked - rounder - phase
    high = math.floor(math.pi * 2**28) / 2**28
    reduced = fma(turns, high - math.pi - 1.2246467991473532e-16, fma(turns, -high, wide)).to(F32)
    odd = [1, -0.1666666, 0.0083330665, -0.00019809586, 2.6057419e-06]
    series = reduced * _polynomial(reduced * reduced, odd)
    result = x.function.variable((series.view(U32) ^ marked.view(I64).to(U32) << 31).view(F32))
    huge = abs(x) > 2.0**22
    with x.function.when(huge.any()):
        result.set(select(huge, operation(name, x), result.get()))
    return result.get()


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, float(coefficient))
    return total


APPROXIMATIONS: dict[tuple[str, DType], Callable[[Reg], Reg]] = {
    **{(function.__name__, F32): function for function in (exp, log, erf, tanh, sigmoid)},
    **{(name, F32): partial(_sine, name, phase) for name, phase in (("sin", 0.0), ("cos", 0.5))},
}
