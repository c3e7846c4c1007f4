"""Every primitive by name. Each family's module holds the type rules beside the NumPy meanings."""

import importlib
import pkgutil
from collections.abc import Mapping

from stolon.ir.primitive import Primitive

PRIMITIVES: Mapping[str, Primitive] = {
    primitive.name: primitive
    for family in pkgutil.iter_modules(__path__, f"{__name__}.")
    for primitive in importlib.import_module(family.name).PRIMITIVES
}
