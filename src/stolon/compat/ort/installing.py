"""The modules that `import onnxruntime` gives after `install`."""

import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from stolon.compat.ort.element_types import TypeHelper
from stolon.core.errors import DeviceError, InputError, ModelError, StolonError

SITE = str(Path(__file__).with_name("site"))
_TOOLS = str(Path(__file__).with_name("tools"))
_EXTENSION = "onnxruntime_pybind11_state"

# What libraries catch, by onnxruntime's names.
_ERRORS = {
    **dict.fromkeys(("Fail", "RuntimeException", "EngineError"), StolonError),
    **dict.fromkeys(
        ("InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NoModel", "NotImplemented"), ModelError
    ),
    "InvalidArgument": InputError,
    "EPFail": DeviceError,
}


def replace_onnxruntime(public: Mapping[str, object]) -> None:
    """The real package, if there is one, still gives the subpackages that are tools."""
    if SITE not in sys.path:
        sys.path.insert(1, SITE)  # programs take the first entry for their own folder
    if getattr(sys.modules.get("onnxruntime"), "OrtValue", None) is public["OrtValue"]:
        return
    loaded = sys.modules.get(f"onnxruntime.capi.{_EXTENSION}")
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    specs = (PathFinder.find_spec("onnxruntime", [entry]) for entry in sys.path)
    real = [Path(x.origin).parent for x in specs if x and x.origin and x.submodule_search_locations][:1]
    capi = [str(folder / "capi") for folder in real]
    _add_module("onnxruntime", [*map(str, real)] or [_TOOLS], public)
    _add_module("onnxruntime.capi", capi, {})
    quantisers = partial(_quantiser, cache(lambda: loaded or _extension_in(capi)))
    for name in ("onnxruntime_inference_collection", _EXTENSION, "_pybind_state"):
        _add_module(f"onnxruntime.capi.{name}", [], {**public, **_ERRORS, "__getattr__": quantisers})
    if not real:
        _add_module("onnxruntime.transformers", [], {})
        _add_module("onnxruntime.transformers.io_binding_helper", [], {"TypeHelper": TypeHelper})


def _add_module(name: str, folders: list[str], contents: Mapping[str, object]) -> None:
    spec = ModuleSpec(name, loader=None)
    spec.submodule_search_locations = folders
    module = sys.modules[name] = module_from_spec(spec)
    vars(module).update(contents, __file__=str(Path(folders[0], "__init__.py")) if folders else __file__)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _quantiser(extension: Callable[[], ModuleType | None], name: str) -> object:
    """The tools pack weights with these native functions. Nothing that runs a model is passed on."""
    if name.startswith("quantize_") and (module := extension()):
        return getattr(module, name)
    raise AttributeError(f"Stolon's onnxruntime has no {name!r}")


def _extension_in(folders: list[str]) -> ModuleType | None:
    spec = PathFinder.find_spec(f"_real_onnxruntime.{_EXTENSION}", folders)  # its own name is taken
    if not spec or not spec.loader:
        return None
    spec.loader.exec_module(module := module_from_spec(spec))
    return module
