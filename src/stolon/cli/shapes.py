"""Input shapes: those that the user typed, and a guess at the rest."""

import re
from collections.abc import Mapping, Sequence

from stolon.cli.terminal import note
from stolon.core.errors import InputError
from stolon.core.ports import Port, likely_shapes

Shape = tuple[int, ...]


_SEPARATORS = "[xX*\N{MULTIPLICATION SIGN}]", ","  # one kind in a shape, or `1x16,384` would have three axes


def assumed_shapes(inputs: Sequence[Port], flags: Sequence[str] | None) -> dict[str, Shape]:
    """Empty if none was typed. Otherwise those of all inputs, with a note on each that was guessed."""
    given = parse_shapes(inputs, flags)
    shapes = complete_shapes(inputs, given) if given else {}
    for name, shape in shapes.items():
        if name not in given:
            note(f"assumed the shape {shape} for input {name!r}")
    return shapes


def parse_shapes(inputs: Sequence[Port], flags: Sequence[str] | None) -> dict[str, Shape]:
    """A model's only input needs no `NAME=`."""
    names = [spec.name for spec in inputs]
    shapes = {}
    for flag in flags or ():
        name, equals, text = flag.rpartition("=")
        if (shape := _parse_shape(text)) is None or not (equals or len(names) == 1):
            raise InputError(f"--shape takes NAME=1x128 or NAME=1,128, not {flag!r}; the inputs are {names}")
        if equals and name not in names:
            advice = "; give each its own --shape" * ("=" in name)
            raise InputError(f"--shape names {name!r}, but the model's inputs are {names}{advice}")
        shapes[name if equals else names[0]] = shape
    return shapes


def _parse_shape(text: str) -> Shape | None:
    """Read `1x128`, `1,128` or `(1, 128)`, and nothing as a scalar. A `1,024` may well be one number."""
    text = text.strip().lstrip("([").rstrip("]), ")
    for separator in _SEPARATORS:
        sizes = re.split(separator, text) if text else []
        if all(re.fullmatch(r"\s*(0|[1-9]\d{0,17})\s*", size) for size in sizes):
            return tuple(map(int, sizes))
    return None


def complete_shapes(inputs: Sequence[Port], given: Mapping[str, Shape]) -> dict[str, Shape]:
    shapes = likely_shapes(inputs, given)
    if name := next((port.name for port in inputs if port.name not in shapes), None):
        raise InputError(f"input {name!r} declares no shape: give it with --shape {name}=...")
    return shapes
