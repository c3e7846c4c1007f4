"""Training data from a .npz file, in shuffled batches."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from stolon.cli import arrays
from stolon.cli.feeds import InputFile
from stolon.cli.terminal import note
from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.core.ports import Port

DEFAULT_BATCH_SIZE = 32


def read_dataset(path: Path, ports: Sequence[Port], target: str | None) -> dict[str, Array]:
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


class ShuffledBatches:
    """Each pass has another order, which depends only on the seed and the number of passes before it."""

    def __init__(
        self,
        data: Mapping[str, Array],
        ports: Sequence[Port],
        target: str | None,
        size: int | None,
        seed: int,
    ) -> None:
        fixed = {x.name: x.shape[0] for x in ports if x.shape and isinstance(x.shape[0], int)}
        self.rows = _count_rows(data, fixed)
        self._split = {name: x for name, x in data.items() if x.shape[:1] == (self.rows,)}
        self._whole = {name: x for name, x in data.items() if name not in self._split}
        if list(self._split) == [target] and self._whole:
            raise InputError(f"{target!r} has {self.rows} rows, but none of the inputs has")
        for name in self._whole:
            note(f"{name!r} goes whole into every batch")
        fixed = {name: n for name, n in fixed.items() if name in self._split}
        self.size = size or next(iter(fixed.values()), DEFAULT_BATCH_SIZE)
        for name, n in fixed.items():
            if n != self.size or not 0 < n <= self.rows:
                raise InputError(
                    f"input {name!r} takes exactly {n} rows at a time, "
                    f"which {self.rows} rows in batches of {self.size} do not give"
                )
        if spare := self.rows % self.size if fixed else 0:
            note(f"the model takes exactly {self.size} rows at a time, so each epoch leaves out {spare}")
        self._starts = range(0, self.rows - spare, self.size)
        self._random = np.random.default_rng(seed)

    def keep_share(self, rank: int, ranks: int) -> None:
        """All ranks shuffle alike, and take the batches in turns."""
        self._starts = self._starts[rank::ranks]

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        # One batch of all rows stays in order: an input of a fixed size may have as many by chance.
        order = self._random.permutation(self.rows) if self.size < self.rows else np.arange(self.rows)
        for start in self._starts:
            rows = order[start : start + self.size]
            yield self._whole | {name: array[rows] for name, array in self._split.items()}


def _count_rows(data: Mapping[str, Array], fixed: Mapping[str, int]) -> int:
    """An array that has the very size that the model fixes need not have a row for each example."""
    counts = {name: len(array) for name, array in data.items() if array.ndim}
    free = {name: count for name, count in counts.items() if count != fixed.get(name)}
    if len(set(free.values())) > 1:
        raise InputError(f"the arrays need one row for each example, but their rows are {free}")
    if not (rows := max((free or counts).values(), default=0)):
        raise InputError("the data has no rows")
    return rows
