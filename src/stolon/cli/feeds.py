"""A model's inputs: read from the user's files and converted to its types, or generated."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import stolon
from stolon.cli import arrays
from stolon.cli.arrays import Content, StoredArray
from stolon.cli.options import Archive, Files, Shapes
from stolon.cli.shapes import Shape, complete_shapes, parse_shapes
from stolon.cli.terminal import note, tensor_type
from stolon.core.dtypes import Array, DType, is_float
from stolon.core.errors import InputError
from stolon.core.ports import Port
from stolon.runtime.calls.feeds import converted, is_scalar_for


class InputFile:
    """A stored array, read in the type that the model takes."""

    def __init__(self, name: str, stored: StoredArray, port: Port | None) -> None:
        dtype = port.dtype if port else stored.dtype
        if not stored.dtype.hasobject:  # which reading refuses, with its own reason
            if _family(stored.dtype) != _family(dtype):
                raise InputError(f"input {name!r} must be {dtype}, but its file holds {stored.dtype}")
            if stored.dtype != dtype and _family(dtype) != "text":
                note(f"converting input {name!r} from {stored.dtype} to {dtype}")
        self.name, self._stored, self._dtype = name, stored, dtype
        self.shape = () if port and is_scalar_for(port, stored.shape) else stored.shape

    def read(self, rows: int | None = None) -> Array:
        array = self._stored.read(rows) if self.shape else self._stored.read().reshape(())
        if _family(self._dtype) != "text":
            return converted(self.name, array, self._dtype)
        try:
            return np.asarray(np.char.decode(array) if array.dtype.kind == "S" else array, object)
        except UnicodeDecodeError as error:
            raise InputError(f"input {self.name!r} holds {error.object!r}, which is not UTF-8") from error


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    archive: Archive = None
    files: Files = None
    shapes: Shapes = None

    @property
    def has_files(self) -> bool:
        return bool(self.archive or self.files)

    def feeds(self, model: stolon.Model) -> dict[str, Array]:
        """Without files, every input is generated. Beside files, only those that `shapes` asks for are."""
        if port := next((x for x in model.inputs if x.is_boxed and x.containers[0] != "optional"), None):
            raise InputError(f"input {port.name!r} is a {port}, which only Python can feed")
        dtypes = {spec.name: spec.dtype for spec in model.inputs}
        asked = parse_shapes(model.inputs, self.shapes)
        if not self.has_files:
            asked = complete_shapes([x for x in model.inputs if not x.is_boxed], asked)
        with self.opened(model) as inputs:
            feeds = {name: each.read() for name, each in inputs.items()}

        random = np.random.default_rng(0)
        for name, shape in asked.items():
            if name not in feeds:
                feeds[name] = _generate(name, dtypes[name], shape, random)
            elif (found := feeds[name].shape) != shape:
                raise InputError(f"input {name!r} has the shape {found}, but --shape says {shape}")
        return feeds

    @contextmanager
    def opened(self, model: stolon.Model) -> Iterator[dict[str, InputFile]]:
        ports = {port.name: port for port in model.inputs}
        names, archive = list(ports), self.archive
        with ExitStack() as stack:
            stored = _named(stack.enter_context(arrays.opened(archive)), archive, names) if archive else {}
            for flag in self.files or ():
                name, path = _name_and_path(flag, names)
                stored[name] = _only_array(stack.enter_context(arrays.opened(path)), path)
            yield {name: InputFile(name, each, ports.get(name)) for name, each in stored.items()}

    def paths(self, model: stolon.Model) -> list[Path]:
        names = [spec.name for spec in model.inputs]
        return [*(_name_and_path(flag, names)[1] for flag in self.files or ()), *filter(None, [self.archive])]


def _name_and_path(flag: str, names: Sequence[str]) -> tuple[str, Path]:
    """Both a name and a path may hold `=`. A model's only input needs no name."""
    if "=" not in flag and len(names) == 1:
        flag = f"{names[0]}={flag}"
    name = max((x for x in names if flag.startswith(f"{x}=")), key=len, default=flag.partition("=")[0])
    if not (path := flag[len(name) + 1 :]):
        raise InputError(f"--input takes NAME=FILE.npy, not {flag!r}; the model's inputs are {names}")
    return name, Path(path)


def _only_array(content: Content, path: Path) -> StoredArray:
    if not isinstance(content, dict):
        return content
    if len(content) != 1:
        raise InputError(f"{path} is an archive of the arrays {list(content)}: pass it with --inputs")
    return next(iter(content.values()))


def _named(content: Content, path: Path, names: Sequence[str]) -> dict[str, StoredArray]:
    """NumPy calls arrays that were saved with no name `arr_0` and so on. Their order is no proof."""
    if isinstance(content, dict) and ("arr_0" not in content or "arr_0" in names):
        return content
    if isinstance(content, dict) and len(content) > 1:
        raise InputError(f"{path} holds unnamed arrays: name them {names}, as in np.savez(file, name=array)")
    if len(names) != 1:
        raise InputError(f"{path} holds one unnamed array: say which of {names} with --input NAME=FILE")
    return {names[0]: _only_array(content, path)}


def _family(dtype: DType) -> str:
    """Types between which only the width differs. `kind` does not know int4 and the other narrow ones."""
    if dtype.kind in "OSU":
        return "text"
    if is_float(dtype):
        return "float"
    return "integer" if dtype.name.startswith(("int", "uint", "bool")) else dtype.kind


def _generate(name: str, dtype: DType, shape: Shape, random: np.random.Generator) -> Array:
    """One is a valid index, mask, length and divisor; a positive float has a root and a logarithm."""
    family = _family(dtype)
    try:
        if family == "float":
            array, content = random.random(shape, np.float32).astype(dtype), "random in [0, 1)"
        else:
            array, content = np.full(shape, "1" if family == "text" else 1, dtype), "ones"
    except (ValueError, MemoryError) as error:
        raise InputError(f"cannot generate input {name!r} with the shape {shape}: {error}") from error
    note(f"generated input {name!r}: {tensor_type(dtype, shape)}, {content}")
    return array
