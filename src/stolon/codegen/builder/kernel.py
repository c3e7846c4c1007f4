"""What a kernel of any back end keeps track of while it is written, and its arithmetic on indices."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from stolon.codegen.builder.values import Function, Index, Reg, operation
from stolon.codegen.expressions.terms import Buffer, Lookup
from stolon.core.dims import Dim, product, symbol
from stolon.core.dtypes import BOOL
from stolon.ir.origin import Origin
from stolon.ir.window import Window

FIRST_PIECE, PIECE_COUNT = symbol("first piece"), symbol("piece count")  # those that one launch covers


class Kernel(Function):
    """Buffers and symbolic sizes become arguments as they are first used.

    So the kernels of two layers that differ only in those have the same text, and are compiled once.
    """

    def __init__(self, family: str) -> None:
        self.family = family
        self.arguments: list[Buffer | Dim] = []
        self.written: dict[Buffer, None] = {}
        self.units: Dim = 1
        self.grain: Dim = 1
        self.scratch_bytes: Dim = 0
        self.flops: Dim = 0
        self.checks: dict[tuple[Origin, Dim], int] = {}
        self.divisible: tuple[Buffer, int] | None = None
        self.panel_width = 1  # of a lookup
        self._in_step: Mapping[Buffer, list[Buffer]] = {}
        self._read_in_step: dict[Buffer, list[Buffer]] = {}
        self._read_freely: set[Buffer] = set()
        self._values: dict[Buffer | Dim, Reg] = {}

    @abstractmethod
    def text(self, name: str) -> str: ...

    @abstractmethod
    def _receive(self, number: int) -> Reg:
        """An argument."""

    def size(self, dim: Dim) -> Index:
        return dim if isinstance(dim, int) else self._argument(dim)

    def passed(self, number: int) -> Reg:
        """As an argument, so that kernels which differ only in this number are one."""
        return self._argument(number)

    def within(self, index: Index, extent: Dim) -> Reg:
        """0 <= index < extent, in one unsigned comparison."""
        return operation("ult", self.index(index), self.size(extent), dtype=BOOL)

    @contextmanager
    def overwriting(self, results: Mapping[Buffer, list[Buffer]]) -> Iterator[None]:
        """Promises that code in here reads an element of a source only on the way to that of its result."""
        self._in_step = results
        yield
        self._in_step = {}

    @property
    def in_place(self) -> list[tuple[Buffer, Buffer]]:
        """Sources with the results that may overwrite them, which rules out a matmul's own operands."""
        sources = (source for source in self._read_in_step if source not in self._read_freely)
        return [(source, result) for source in sources for result in self._read_in_step[source]]

    def in_pieces(self, weight: Buffer, count: int) -> tuple[Index, Dim]:
        """Let a launch cover only some of a weight's equal pieces. Gives the first one, and their number."""
        self.divisible = weight, count
        self.size(PIECE_COUNT)
        return self.size(FIRST_PIECE), PIECE_COUNT

    def unravel(self, flat: Index, extents: Sequence[Dim]) -> list[Index]:
        point: list[Index] = [0] * len(extents)
        long = [axis for axis, extent in enumerate(extents) if extent not in (0, 1)]
        for axis in reversed(long[1:]):
            extent = self.size(extents[axis])
            outer = flat // extent
            point[axis], flat = flat - outer * extent, outer
        if long:
            point[long[0]] = flat
        return point

    def ravel(self, point: Sequence[Index], extents: Sequence[Dim]) -> Index:
        """Where a point lies in C order. Axes that it leaves out, at the end, are at 0."""
        return self.offset(point, [product(extents[axis + 1 :]) for axis in range(len(point))])

    def offset(self, point: Sequence[Index], strides: Sequence[Dim], start: Dim = 0) -> Index:
        total: Index = self.size(start)
        for index, stride in zip(point, strides, strict=True):
            if stride != 0 and not (isinstance(index, int) and index == 0):
                total = index * self.size(stride) + total
        return total

    def window_origin(self, window: Window, position: Sequence[Index]) -> list[Index]:
        """Where the first tap falls, which may be in the padding."""
        axes = zip(position, window.strides, window.pads, strict=True)
        return [index * stride - self.size(low) for index, stride, (low, _) in axes]

    def _argument(self, key: Buffer | Dim) -> Reg:
        if key not in self._values:
            self._values[key] = self._receive(len(self.arguments))
            self.arguments.append(key)
        return self._values[key]

    def _to_write(self, buffer: Buffer) -> Reg:
        self.written[buffer] = None
        return self._argument(buffer)

    def _to_read(self, buffer: Buffer) -> Reg:
        if buffer in self._in_step:
            self._read_in_step[buffer] = self._in_step[buffer]
        else:
            self._read_freely.add(buffer)
        return self._argument(buffer)

    def _check_number(self, lookup: Lookup) -> int:
        return self.checks.setdefault((lookup.origin, lookup.extent), len(self.checks) + 1)
