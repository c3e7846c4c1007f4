"""Input shapes: those that the user typed, and a guess at the rest."""

import re
from collections.abc import Mapping, Sequence

from stolon.cli.terminal import note
from stolon.core.errors import InputError
from stolon.core.ports import Port

Shape = tuple[int, ...]

# Long enough for a sequence, and it survives the five halvings of a typical image network.
FREE_SIZE = 64


def assumed_shapes(inputs: Sequence[Port], flags: Sequence[str] | None) -> dict[str, Shape]:
    """Empty if none was typed. Otherwise those of all inputs, with a note on each that was guessed."""
    given = parse_shapes(inputs, flags)
    shapes = complete_shapes(inputs, given) if given else {}
    for name, shape in shapes.items():
        if name not in given:
            note(f"assumed the shape {shape} for input {name!r}")
    return shapes


def parse_shapes(inputs: Sequence[Port], flags: Sequence[str] | None) -> dict[str, Shape]:
    """Read `NAME=1x128`, `NAME=1,128` or `NAME=(1, 128)`. A scalar is `NAME=`."""
    names = [spec.name for spec in inputs]
    shapes = {}
    for flag in flags or ():
        name, equals, text = flag.rpartition("=")
        sizes = re.split(r"[xX,]", text) if (text := text.strip("()[], ")) else []
        if not equals or not all(re.fullmatch(r"\s*\d{1,18}\s*", size) for size in sizes):
            raise InputError(f"--shape takes NAME=1x128 or NAME=1,128, not {flag!r}")
        if name not in names:
            raise InputError(f"--shape names {name!r}, but the model's inputs are {names}")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def complete_shapes(inputs: Sequence[Port], given: Mapping[str, Shape]) -> dict[str, Shape]:
    """Give every input a shape.

    A named dimension takes its size from a given shape that has it. Failing that, one that leads
    some input is taken for a batch, of one, and any other is `FREE_SIZE`.
    """
    named = {spec.shape[0]: 1 for spec in inputs if spec.shape}
    for spec in inputs:
        named.update(zip(spec.shape or (), given.get(spec.name, ()), strict=False))

    def size_of(axis: int, dimension: int | str | None) -> int:
        if isinstance(dimension, int):
            return dimension
        if dimension in (None, "?"):
            return FREE_SIZE if axis else 1
        return named.get(dimension, FREE_SIZE)

    shapes = {}
    for spec in inputs:
        if spec.name in given:
            shapes[spec.name] = given[spec.name]
        elif spec.shape is None:
            raise InputError(f"input {spec.name!r} declares no shape: give it with --shape {spec.name}=...")
        else:
            shapes[spec.name] = tuple(size_of(axis, dimension) for axis, dimension in enumerate(spec.shape))
    return shapes
