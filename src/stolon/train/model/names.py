"""The names by which globs know a node. Exporters call weights `val_97`, but keep their modules' paths."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

import onnx

from stolon.train.model.exporters import module_of

MOST_LISTED = 24


def names_of(node: onnx.NodeProto) -> list[str]:
    """The path of its module comes first, if that is known."""
    return [name for name in (module_of(node), node.name) if name]


def module_path(node: onnx.NodeProto) -> str:
    """From its metadata, or else from a name such as `/layers.0/q_proj/MatMul`."""
    return module_of(node) or node.name.rpartition("/")[0].strip("/").replace("/", ".")


def is_matched(names: Iterable[str], glob: str) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for name in names)


def listed(names: Iterable[str]) -> str:
    """For an error. Names that differ only in their numbers are given once, as a glob."""
    alike: dict[str, dict[str, None]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\d+", "*", name), {})[name] = None
    shown = [repr(glob if len(own) > 1 else next(iter(own))) for glob, own in alike.items()]
    more = f" and {len(shown) - MOST_LISTED} more" if len(shown) > MOST_LISTED else ""
    return ", ".join(shown[:MOST_LISTED]) + more or "none"
