"""Where values come from, and the one way in which a tensor's contents become sizes."""

import numpy as np

from stolon.core.dtypes import I64
from stolon.ir.primitive import Kind, Primitive, Type

PRIMITIVES = (
    Primitive("input", Kind.SOURCE, None, lambda: None),
    Primitive(
        "constant", Kind.SOURCE, lambda *, value: Type(value.dtype, value.shape), lambda *, value: value
    ),
    # A small integer tensor of symbolic dimensions: what Shape returns.
    Primitive(
        "sizes",
        Kind.SOURCE,
        lambda *, dims, shape, dtype: Type(dtype, shape),
        lambda *, dims, shape, dtype: np.array(dims, I64).astype(dtype).reshape(shape),
    ),
    Primitive(
        "iota", Kind.SOURCE, lambda *, size: Type(I64, (size,)), lambda *, size: np.arange(size, dtype=I64)
    ),
    # Has no results: whoever runs it records the operand's elements as bindings.
    Primitive("bind", Kind.HOST, None, lambda x: ()),
)
