"""ONNX operators, by family, as compositions of primitives. Importing this package declares them all."""

import importlib
import pkgutil

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
