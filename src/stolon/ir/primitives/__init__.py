"""Every primitive by name. Each family's module holds the type rules beside the NumPy meanings."""

from types import MappingProxyType

from stolon.ir.primitives import (
    classical,
    control,
    elementwise,
    fallback,
    indexing,
    noise,
    products,
    quantization,
    recurrence,
    reductions,
    selection,
    sequences,
    sources,
    text,
    views,
)

PRIMITIVES = MappingProxyType(
    {
        primitive.name: primitive
        for family in (
            sources,
            control,
            sequences,
            fallback,
            elementwise,
            views,
            indexing,
            recurrence,
            reductions,
            products,
            quantization,
            selection,
            noise,
            text,
            classical,
        )
        for primitive in family.PRIMITIVES
    }
)
