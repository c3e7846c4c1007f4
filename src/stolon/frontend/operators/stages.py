"""Stolon's own operators, by which values pass between the stages of a split model."""

from stolon.core.dtypes import F32
from stolon.frontend.halves import OWN_DOMAIN
from stolon.frontend.model_file import dtype_of
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value


@operator("Carry", domain=OWN_DOMAIN)
def carry(x: Value, *, to: int) -> Value:
    """A cast that never rounds."""
    return ops.cast(x, dtype_of(to))


@operator("PackShape", domain=OWN_DOMAIN)
def pack_shape(x: Value) -> Value:
    """An empty tensor. Sizes that arrive as a shape stay symbols, where as elements they would be data."""
    return ops.full(x.builder, (0, *x.shape), 0, F32)


@operator("UnpackShape", domain=OWN_DOMAIN)
def unpack_shape(packed: Value) -> Value:
    """A stand-in for the tensor. Nothing reads its elements, so it is never computed."""
    return ops.full(packed.builder, packed.shape[1:], 0, F32)
