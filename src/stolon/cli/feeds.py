"""A model's inputs: read from the user's files and converted to its types, or generated."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import stolon
from stolon.cli import arrays
from stolon.cli.arrays import Array
from stolon.cli.shapes import Shape, complete_shapes, parse_shapes
from stolon.cli.terminal import note, tensor_type
from stolon.core.errors import InputError


def gather_feeds(
    model: stolon.Model, archive: Path | None, files: Sequence[str] | None, shapes: Sequence[str] | None
) -> dict[str, Array]:
    """Without files, every input is generated. Beside files, only those that `shapes` asks for are."""
    dtypes = {spec.name: spec.dtype for spec in model.inputs}
    asked = parse_shapes(model, shapes)
    if archive is None and not files:
        feeds, asked = {}, complete_shapes(model, asked)
    else:
        feeds = _read_archive(archive, list(dtypes)) if archive else {}
        feeds.update(map(_read_file, files or ()))
        feeds = {name: _convert(name, array, dtypes.get(name, array.dtype)) for name, array in feeds.items()}

    random = np.random.default_rng(0)
    for name, shape in asked.items():
        if name not in feeds:
            feeds[name] = _generate(name, dtypes[name], shape, random)
        elif feeds[name].shape != shape:
            raise InputError(f"input {name!r} has the shape {feeds[name].shape}, but --shape says {shape}")
    return feeds


def _read_archive(path: Path, input_names: Sequence[str]) -> dict[str, Array]:
    content = arrays.read(path)
    if isinstance(content, dict):
        return content
    if len(input_names) != 1:
        raise InputError(f"{path} holds one unnamed array: say which of {input_names} with --input NAME=FILE")
    return {input_names[0]: content}


def _read_file(flag: str) -> tuple[str, Array]:
    name, _, path = flag.partition("=")
    if not path:
        raise InputError(f"--input takes NAME=FILE.npy, not {flag!r}")
    content = arrays.read(Path(path))
    if isinstance(content, dict):
        raise InputError(f"{path} is an archive of named arrays: pass it with --inputs")
    return name, content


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
    if _family(array.dtype) != family:
        raise InputError(f"input {name!r} must be {dtype}, but its file holds {array.dtype}")
    if array.dtype == dtype:
        return array
    if family == "text":
        return array.astype(str).astype(dtype)
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    lost = np.isfinite(array) & ~np.isfinite(converted) if family == "float" else converted != array
    if lost.any():
        raise InputError(f"input {name!r} must be {dtype}, which cannot hold its value {array[lost][0]}")
    note(f"converted input {name!r} from {array.dtype} to {dtype}")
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
