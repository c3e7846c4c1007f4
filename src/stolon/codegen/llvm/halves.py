"""16-bit floats, which are stored as they are and computed on as float32.

Where the processor has no instruction for a conversion, LLVM would call a helper that a JIT does
not have, so those are integer code.
"""

from stolon.codegen.llvm.registers import Reg, select
from stolon.core.dtypes import F16, F32, F64, U16, U32, DType


def widen(bits: Reg, dtype: DType) -> Reg:
    """From the uint16 that holds a float16 or a bfloat16."""
    if dtype != F16:
        return (bits.to(U32) << 16).view(F32)
    if _converts_float16(bits):
        return bits.view(F16).to(F32)
    wide = bits.to(U32)
    magnitude = (wide & 0x7FFF) << 13
    rebiased = (magnitude.view(F32) * 2.0**112).view(U32)
    unsigned = select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, rebiased)
    return (unsigned | (wide & 0x8000) << 16).view(F32)


def narrow(value: Reg, dtype: DType) -> Reg:
    """To the nearest value, ties to even, as a uint16."""
    if dtype == F16 and _converts_float16(value):
        return value.to(F16).view(U16)
    bits = value.view(U32)
    if dtype != F16:
        return select(value.is_nan(), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(U16)
    size, magnitude = abs(value), bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = (size + 0.5).view(U32) - 0x3F000000  # the addition rounds to a multiple of 2**-24
    finite = select(size < 2.0**-14, subnormal, normal)
    special = select(value.is_nan(), bits.like(0x7E00), 0x7C00)
    return (select(size < 65536.0, finite, special) | bits >> 16 & 0x8000).to(U16)


def rounded_to_odd(value: Reg) -> Reg:
    """Any number as float32, whose last bit is set if any were lost. Rounding it again is then exact."""
    if value.dtype == F32 or value.dtype.itemsize <= 2:
        return value.to(F32)
    if not value.is_float and value.dtype.itemsize == 8:  # first to the 53 bits of a float64
        odd = (value | (value & 0x7FF) + 0x7FF) & ~0x7FF
        value = select(abs(value.to(F64)) < 2.0**53, value, odd)
    exact = value.to(F64)
    nearest = exact.to(F32)
    size, wanted = abs(nearest.to(F64)), abs(exact)
    truncated = nearest.view(U32) - (size > wanted).to(U32)
    return (truncated | ((size > wanted) | (size < wanted)).to(U32)).view(F32)


def _converts_float16(value: Reg) -> bool:
    return value.function.target.has("f16c") or not value.function.target.is_x86
