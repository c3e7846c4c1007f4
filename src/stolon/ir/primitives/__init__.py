"""Every primitive by name. Each family's module holds the type rules beside the NumPy meanings."""

from types import MappingProxyType

from stolon.ir.primitives import (
    elementwise,
    indexing,
    noise,
    products,
    recurrence,
    reductions,
    selection,
    sources,
    text,
    views,
)

PRIMITIVES = MappingProxyType(
    {
        primitive.name: primitive
        for family in (
            sources,
            elementwise,
            views,
            indexing,
            recurrence,
            reductions,
            products,
            selection,
            noise,
            text,
        )
        for primitive in family.PRIMITIVES
    }
)
