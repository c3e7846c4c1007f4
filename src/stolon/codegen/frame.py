"""What a kernel of any back end keeps track of while it is written, and its arithmetic on indices."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from stolon.codegen.terms import Buffer, Lookup
from stolon.codegen.weights import FIRST_PIECE, PIECE_COUNT
from stolon.core.dims import Dim, product
from stolon.ir.graph import Origin

_Number = TypeVar("_Number")  # the back end's own values, which have the operators of integers


class Frame(Generic[_Number]):
    def __init__(self) -> None:
        self.written: dict[Buffer, None] = {}
        self.may_alias = False  # its caller may give the same memory for an input and an output
        self.units: Dim = 1
        self.scratch_bytes: Dim = 0
        self.flops: Dim = 0
        self.checks: dict[tuple[Origin, Dim], int] = {}
        self.divisible: tuple[Buffer, int] | None = None
        self._in_step: Mapping[Buffer, Buffer] = {}
        self._read_in_step: dict[Buffer, Buffer] = {}
        self._read_freely: set[Buffer] = set()

    def size(self, dim: Dim) -> _Number | int:
        """A symbolic one becomes an argument."""
        raise NotImplementedError

    @contextmanager
    def overwriting(self, results: Mapping[Buffer, Buffer]) -> Iterator[None]:
        """Promises that code in here reads an element of a source only on the way to that of its result."""
        self._in_step = results
        yield
        self._in_step = {}

    @property
    def in_place(self) -> list[tuple[Buffer, Buffer]]:
        """Sources with the results that may overwrite them, which rules out a product's own operands."""
        return [pair for pair in self._read_in_step.items() if pair[0] not in self._read_freely]

    def in_pieces(self, weight: Buffer, count: int) -> tuple[_Number | int, Dim]:
        """Let a launch cover only some of a weight's equal pieces. Gives the first one, and their number."""
        self.divisible = weight, count
        self.size(PIECE_COUNT)
        return self.size(FIRST_PIECE), PIECE_COUNT

    def unravel(self, flat: Any, extents: Sequence[Dim]) -> list[_Number | int]:
        point: list[_Number | int] = [0] * len(extents)
        long = [axis for axis, extent in enumerate(extents) if extent not in (0, 1)]
        for axis in reversed(long[1:]):
            extent = self.size(extents[axis])
            outer = flat // extent
            point[axis], flat = flat - outer * extent, outer
        if long:
            point[long[0]] = flat
        return point

    def ravel(self, point: Sequence[Any], extents: Sequence[Dim]) -> _Number | int:
        """Where a point lies in C order. Axes that it leaves out, at the end, are at 0."""
        return self.offset(point, [product(extents[axis + 1 :]) for axis in range(len(point))])

    def offset(self, point: Sequence[Any], strides: Sequence[Dim], start: Dim = 0) -> _Number | int:
        total: _Number | int = self.size(start)
        for index, stride in zip(point, strides, strict=True):
            if stride != 0 and not (isinstance(index, int) and index == 0):
                total = index * self.size(stride) + total
        return total

    def _note_read(self, buffer: Buffer) -> None:
        if buffer in self._in_step:
            self._read_in_step[buffer] = self._in_step[buffer]
        else:
            self._read_freely.add(buffer)

    def _check_number(self, lookup: Lookup) -> int:
        return self.checks.setdefault((lookup.origin, lookup.extent), len(self.checks) + 1)
