"""ONNX operators, by family, as compositions of primitives. Importing this package declares them all."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
