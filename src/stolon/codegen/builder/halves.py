"""16-bit floats, which are stored as they are and computed on as float32.

Where the processor has no instruction for a conversion, LLVM would call a helper that a JIT does
not have, so those are integer code.
"""

from stolon.codegen.builder.values import Reg, operation, select
from stolon.core.dtypes import F16, F32, U16, U32, DType


def widen(bits: Reg, dtype: DType) -> Reg:
    """From the uint16 that holds a float16 or a bfloat16."""
    if dtype != F16:
        return (bits.to(U32) << 16).view(F32)
    if bits.function.converts_float16:
        return operation("widen_f16", bits, dtype=F32)
    wide = bits.to(U32)
    magnitude = (wide & 0x7FFF) << 13
    rebiased = (magnitude.view(F32) * 2.0**112).view(U32)
    unsigned = select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, rebiased)
    return (unsigned | (wide & 0x8000) << 16).view(F32)


def narrow(value: Reg, dtype: DType) -> Reg:
    """To the nearest value, ties to even, as a uint16."""
    if dtype == F16 and value.function.converts_float16:
        return operation("narrow_f16", value, dtype=U16)
    bits = value.view(U32)
    if dtype != F16:
        return select(value.is_nan(), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(U16)
    size, magnitude = abs(value), bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = (size + 0.5).view(U32) - 0x3F000000  # the addition rounds to a multiple of 2**-24
    finite = select(size < 2.0**-14, subnormal, normal)
    special = select(value.is_nan(), bits.like(0x7E00), 0x7C00)
    return (select(size < 65536.0, finite, special) | bits >> 16 & 0x8000).to(U16)
