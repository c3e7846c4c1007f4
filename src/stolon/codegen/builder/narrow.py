"""Rounding to the formats of 8 bits and fewer, each of which lies in a byte. They are read through tables."""

from typing import Any

import ml_dtypes
import numpy as np

from stolon.codegen.builder.values import Reg, operation, select, smaller
from stolon.core.dtypes import F64, I32, U8, DType, is_float


def encode(x: Reg, dtype: DType) -> Reg:
    """As `ml_dtypes` does. Integers wrap, and a float that an integer format cannot hold gives 0."""
    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    form = describe(dtype)
    if not is_float(dtype):
        if x.is_float:
            x = select((x > form.min - 1) & (x < form.max + 1), x, 0.0).to(I32)
        return x.to(U8) & (1 << int(form.bits)) - 1

    def code(value: float) -> int:
        return int(np.array(value, F64).astype(dtype).view(U8))

    size, dropped = abs(x), 23 - form.nmant
    bits, smallest_normal = size.view(I32), float(form.smallest_normal)
    rounded = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped
    normal = rounded - (126 + form.minexp << form.nmant)
    subnormal = operation("rint", smaller(size, smallest_normal) / float(form.smallest_subnormal)).to(I32)
    unsigned, is_negative = select(size < smallest_normal, subnormal, normal), x.view(I32) < 0

    def special(value: float) -> Reg:
        return select(is_negative, bits.like(code(-value)), code(value))

    finite = select(unsigned.equals(0), special(0.0), unsigned + special(1.0) - code(1.0))
    return select(x.is_nan(), special(np.nan), select(unsigned > code(form.max), special(np.inf), finite)).to(
        U8
    )
