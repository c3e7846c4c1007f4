"""A model's inputs: read from the user's files and converted to its types, or generated."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import stolon
from stolon.cli import arrays
from stolon.cli.arrays import Array, StoredArray
from stolon.cli.shapes import Shape, complete_shapes, parse_shapes
from stolon.cli.terminal import note, tensor_type
from stolon.core.errors import InputError


class InputFile:
    """A stored array, read in the type that the model takes."""

    def __init__(self, name: str, stored: StoredArray, dtype: np.dtype[Any]) -> None:
        if _family(stored.dtype) != _family(dtype):
            raise InputError(f"input {name!r} must be {dtype}, but its file holds {stored.dtype}")
        if stored.dtype != dtype and _family(dtype) != "text":
            note(f"converting input {name!r} from {stored.dtype} to {dtype}")
        self.name, self.shape, self._stored, self._dtype = name, stored.shape, stored, dtype

    def read(self, rows: int | None = None) -> Array:
        return _convert(self.name, self._stored.read(rows), self._dtype)


def gather_feeds(
    model: stolon.Model, archive: Path | None, files: Sequence[str] | None, shapes: Sequence[str] | None
) -> dict[str, Array]:
    """Without files, every input is generated. Beside files, only those that `shapes` asks for are."""
    dtypes = {spec.name: spec.dtype for spec in model.inputs}
    asked = parse_shapes(model.inputs, shapes)
    if archive is None and not files:
        feeds, asked = {}, complete_shapes(model.inputs, asked)
    else:
        with open_inputs(model, archive, files) as inputs:
            feeds = {name: each.read() for name, each in inputs.items()}

    random = np.random.default_rng(0)
    for name, shape in asked.items():
        if name not in feeds:
            feeds[name] = _generate(name, dtypes[name], shape, random)
        elif feeds[name].shape != shape:
            raise InputError(f"input {name!r} has the shape {feeds[name].shape}, but --shape says {shape}")
    return feeds


@contextmanager
def open_inputs(
    model: stolon.Model, archive: Path | None, files: Sequence[str] | None
) -> Iterator[dict[str, InputFile]]:
    dtypes = {spec.name: spec.dtype for spec in model.inputs}
    with ExitStack() as stack:
        stored = _named(stack.enter_context(arrays.opened(archive)), list(dtypes)) if archive else {}
        for flag in files or ():
            name, _, path = flag.partition("=")
            if not path:
                raise InputError(f"--input takes NAME=FILE.npy, not {flag!r}")
            content = stack.enter_context(arrays.opened(Path(path)))
            if isinstance(content, dict):
                raise InputError(f"{path} is an archive of named arrays: pass it with --inputs")
            stored[name] = content
        yield {name: InputFile(name, each, dtypes.get(name, each.dtype)) for name, each in stored.items()}


def _named(content: StoredArray | dict[str, StoredArray], names: Sequence[str]) -> dict[str, StoredArray]:
    if isinstance(content, dict):
        return content
    if len(names) != 1:
        raise InputError(
            f"{content.path} holds one unnamed array: say which of {names} with --input NAME=FILE"
        )
    return {names[0]: content}


def _family(dtype: np.dtype[Any]) -> str:
    """Go by name, since `kind` does not know bfloat16 and the other narrow types."""
    if dtype.kind in "OSU":
        return "text"
    if "float" in dtype.name:
        return "float"
    return "integer" if dtype.name.startswith(("int", "uint", "bool")) else dtype.name


def _convert(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Change a number's width. Floats may round, but no value may overflow."""
    family = _family(dtype)
    if array.dtype == dtype:
        return array
    if family == "text":
        return array.astype(str).astype(dtype)
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    lost = np.isfinite(array) & ~np.isfinite(converted) if family == "float" else converted != array
    if lost.any():
        raise InputError(f"input {name!r} must be {dtype}, which cannot hold its value {array[lost][0]}")
    return converted


def _generate(name: str, dtype: np.dtype[Any], shape: Shape, random: np.random.Generator) -> Array:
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
