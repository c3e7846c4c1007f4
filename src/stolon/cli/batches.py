"""Streams input files through a model along axis 0, and joins the outputs on disk."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from pathlib import Path

import stolon
from stolon.cli.feeds import InputFile
from stolon.cli.saving import Spool, spooling
from stolon.cli.terminal import note, progress
from stolon.core.errors import InputError
from stolon.core.ports import Port

Inputs = Mapping[str, InputFile]


def run_in_batches(
    model: stolon.Model, inputs: Inputs, batch_size: int, whole: Collection[str], output: Path
) -> dict[str, Spool]:
    split = _batched_inputs(model, inputs, whole)
    rows = _count_rows(split)
    full_batches, rest = divmod(rows, batch_size)
    fixed = fixed_rows(port for port in model.inputs if port.name in split)
    check_fixed_rows(fixed, rows, batch_size, may_leave_rows=False)
    if not fixed:
        _check_outputs_follow(model, inputs, split, min(batch_size, rows) + 1)

    constants = {name: each.read() for name, each in inputs.items() if name not in split}
    for name in constants:
        note(f"input {name!r} goes whole into every batch")
    sizes = [batch_size] * full_batches + [rest] * bool(rest)
    batches = (constants | {name: each.read(size) for name, each in split.items()} for size in sizes)
    with (
        spooling(output, [port.name for port in model.outputs]) as spools,
        progress("rows", rows) as advance,
        closing(model.map(batches, timeout=None)) as results,  # type: ignore[type-var]
    ):
        for size, outputs in zip(sizes, results, strict=True):
            for name, array in outputs.items():
                _check_rows(name, array.shape, size)
                spools[name].append(array)
            advance(size)
    return spools


def fixed_rows(ports: Iterable[Port]) -> dict[str, int]:
    return {x.name: x.shape[0] for x in ports if x.shape and isinstance(x.shape[0], int)}


def check_fixed_rows(fixed: Mapping[str, int], rows: int, batch_size: int, *, may_leave_rows: bool) -> None:
    for name, size in fixed.items():
        if size != batch_size or not 0 < size <= rows or (rows % size and not may_leave_rows):
            raise InputError(
                f"input {name!r} takes exactly {size} rows at a time, "
                f"which {rows} rows in batches of {batch_size} do not give"
            )


def _batched_inputs(model: stolon.Model, inputs: Inputs, whole: Collection[str]) -> Inputs:
    """Axis 0 is no batch axis if it has the size that the model fixes, or the name of some later axis."""
    if unknown := set(whole) - set(inputs):
        raise InputError(f"--whole names {min(unknown)!r}, but the inputs given are {list(inputs)}")
    inner = {size for port in model.inputs for size in (port.shape or ())[1:] if isinstance(size, str)}
    inner.discard("?")
    # An input that the model does not declare replaces an initializer.
    leading = {x.name: x.shape[0] if x.shape else None for x in model.inputs if x.name not in whole}
    split = {
        name: each
        for name, each in inputs.items()
        if name in leading and each.shape and leading[name] not in (each.shape[0], *inner)
    }
    if not split:
        raise InputError("no input has a batch axis to split: run without --batch-size")
    return split


def _count_rows(split: Inputs) -> int:
    counts = {name: each.shape[0] for name, each in split.items()}
    rows, *others = set(counts.values())
    if others:
        raise InputError(
            f"the inputs differ in their rows, {counts}: name any that has no batch axis with --whole NAME"
        )
    if not rows:
        raise InputError("the inputs have no rows")
    return rows


def _check_outputs_follow(model: stolon.Model, inputs: Inputs, split: Inputs, rows: int) -> None:
    """Ask about another batch size too, since an axis may have a batch's size by chance."""
    shapes = {name: each.shape for name, each in inputs.items()}
    shapes |= {name: (rows, *each.shape[1:]) for name, each in split.items()}
    try:
        output_shapes = model.summary(shapes).output_shapes
    except InputError as error:
        raise InputError(f"cannot split {list(split)} into batches; with {rows} rows, {error}") from error
    for name, shape in output_shapes.items():
        if shape is not None and shape[:1] != (None,):
            _check_rows(name, shape, rows)


def _check_rows(name: str, shape: tuple[int | None, ...], rows: int) -> None:
    if shape[:1] != (rows,):
        raise InputError(
            f"cannot join output {name!r} along axis 0: a batch of {rows} rows gives it the shape {shape}"
        )
