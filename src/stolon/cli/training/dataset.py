"""Training data from a .npz file, in shuffled batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from stolon.cli import arrays
from stolon.cli.batches import check_fixed_rows, fixed_rows
from stolon.cli.feeds import InputFile
from stolon.cli.terminal import note
from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.core.ports import Port
from stolon.runtime.calls.feeds import Feeds

DEFAULT_BATCH_SIZE, DEFAULT_TEXTS = 32, 4


def _read(path: Path, ports: Sequence[Port], target: str | None) -> dict[str, Array]:
    """Inputs come in the model's types. The target comes as it is stored: the trainer takes any numbers."""
    names = [port.name for port in ports]
    with arrays.opened(path) as stored:
        if not isinstance(stored, dict):
            raise InputError(f"{path} holds one unnamed array, but training needs a .npz file of {names}")
        if missing := [x.name for x in ports if x.name not in stored and "optional" not in x.containers]:
            raise InputError(
                f"{path} has no array {missing[0]!r}: training needs {names}, and it has {list(stored)}"
            )
        if unused := [name for name in stored if name not in names]:
            note(f"ignoring the arrays {unused}")
        return {
            x.name: (stored[x.name] if x.name == target else InputFile(x.name, stored[x.name], x)).read()
            for x in ports
            if x.name in stored
        }


class Shuffled:
    """Each pass has another order, which depends only on the seed and the number of passes before it."""

    def __init__(
        self, rows: int, fixed: dict[str, int], size: int, seed: int, take: Callable[[Array], Feeds]
    ) -> None:
        """`take` makes the batch of some rows."""
        check_fixed_rows(fixed, rows, size, may_leave_rows=True)
        if spare := rows % size if fixed else 0:
            note(f"the model takes exactly {size} rows at a time, so each epoch leaves out {spare}")
        self._rows, self._size, self._take = rows, size, take
        self._starts, self._random = range(0, rows - spare, size), np.random.default_rng(seed)

    def keep_share(self, rank: int, ranks: int) -> None:
        """All ranks shuffle alike, and take the batches in turns."""
        self._starts = self._starts[rank::ranks]

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Feeds]:
        # One batch of all rows stays in order: an input of a fixed size may have as many by chance.
        order = self._random.permutation(self._rows) if self._size < self._rows else np.arange(self._rows)
        for start in self._starts:
            yield self._take(order[start : start + self._size])


def array_batches(
    path: Path, ports: Sequence[Port], target: str | None, size: int | None, seed: int
) -> Shuffled:
    data = _read(path, ports, target)
    fixed = fixed_rows(ports)
    count = _count_rows(data, fixed)
    split = {name: x for name, x in data.items() if x.shape[:1] == (count,)}
    whole = {name: x for name, x in data.items() if name not in split}
    if list(split) == [target] and whole:
        raise InputError(f"{target!r} has {count} rows, but none of the inputs has")
    for name in whole:
        note(f"{name!r} goes whole into every batch")
    fixed = {name: n for name, n in fixed.items() if name in split}
    size = size or next(iter(fixed.values()), DEFAULT_BATCH_SIZE)
    return Shuffled(count, fixed, size, seed, lambda rows: whole | {x: data[x][rows] for x in split})


def _count_rows(data: Mapping[str, Array], fixed: Mapping[str, int]) -> int:
    """An array that has the very size that the model fixes need not have a row for each example."""
    counts = {name: len(array) for name, array in data.items() if array.ndim}
    free = {name: count for name, count in counts.items() if count != fixed.get(name)}
    if len(set(free.values())) > 1:
        raise InputError(f"the arrays need one row for each example, but their rows are {free}")
    if not (rows := max((free or counts).values(), default=0)):
        raise InputError("the data has no rows")
    return rows
