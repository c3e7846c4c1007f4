"""The frame of every kernel: its arguments, its share of the work, and loops over vectors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from stolon.backends.cpu.target import Target
from stolon.codegen.llvm.function import Function
from stolon.codegen.llvm.pointer import Pointer
from stolon.codegen.llvm.registers import Index, Reg, least
from stolon.codegen.terms import Buffer, Lookup
from stolon.codegen.weights import FIRST_PIECE, PIECE_COUNT
from stolon.core.dims import Dim, ceil_div, maximum
from stolon.core.dtypes import I32, I64, U8, U64, DType
from stolon.ir.graph import Origin

CACHE_LINE = 64
# Work is measured in vector instructions. Less than this is not worth handing to another thread.
SMALLEST_SHARE = 8192


class Kernel(Function):
    """`kernel(arguments, first, last, scratch)` does the units of work from `first` up to `last`.

    It returns 0, or the number of the check that failed. Buffers and symbolic sizes become arguments as they
    are first used, so the kernels of two layers that differ only in those have the same text.
    """

    def __init__(self, target: Target, family: str) -> None:
        super().__init__(target, 4)
        self.family = family
        self.lanes = target.lanes
        self.arguments: dict[Buffer | Dim, Reg] = {}
        self.written: dict[Buffer, None] = {}
        self.may_alias = False  # its caller may give the same memory for an input and an output
        self._in_step: Mapping[Buffer, Buffer] = {}
        self._read_in_step: dict[Buffer, Buffer] = {}
        self._read_freely: set[Buffer] = set()
        self.helpers: dict[str, tuple[int, Callable[[Function], None]]] = {}
        self.units: Dim = 1
        self.grain: Dim = 1
        self.scratch_bytes: Dim = 0
        self.flops: Dim = 0
        self.checks: dict[tuple[Origin, Dim], int] = {}
        self.divisible: tuple[Buffer, int] | None = None

    def size(self, dim: Dim) -> Index:
        return dim if isinstance(dim, int) else self._argument(dim)

    def reads(self, buffer: Buffer) -> Pointer:
        if buffer in self._in_step:
            self._read_in_step[buffer] = self._in_step[buffer]
        else:
            self._read_freely.add(buffer)
        constant = not self.may_alias and buffer not in self._in_step
        return Pointer.at(self._argument(buffer), buffer.dtype, constant=constant)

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

    def writes(self, buffer: Buffer) -> Pointer:
        self.written[buffer] = None
        return Pointer.at(self._argument(buffer), buffer.dtype)

    def in_pieces(self, weight: Buffer, count: int) -> tuple[Index, Dim]:
        """Let a launch cover only some of a weight's equal pieces. Gives the first one, and their number."""
        self.divisible = weight, count
        self.size(PIECE_COUNT)
        return self.size(FIRST_PIECE), PIECE_COUNT

    def scratch(self, dtype: DType, count: Dim) -> Pointer:
        """Memory that belongs to this thread for the length of the call."""
        start = self.scratch_bytes
        self.scratch_bytes = start + ceil_div(count * dtype.itemsize, CACHE_LINE) * CACHE_LINE
        return (Pointer.at(self.parameters[3], U8) + self.size(start)).view(dtype)

    def fail_if(self, stray: Reg, lookup: Lookup) -> None:
        self.return_if(stray, self.checks.setdefault((lookup.origin, lookup.extent), len(self.checks) + 1))

    def call_helper(self, name: str, arguments: Sequence[Index], define: Callable[[Function], None]) -> None:
        """Call a function that kernels share. `define` writes its body, once for each name."""
        self.helpers[name] = len(arguments), define
        self.call(name, arguments)

    @contextmanager
    def share(self, extents: Sequence[Dim], cost: Dim) -> Iterator[list[Index]]:
        """Loop over this call's share of a grid of units, each of which takes about `cost` instructions."""
        for extent in extents:
            self.units = self.units * extent
        self.grain = ceil_div(SMALLEST_SHARE, maximum(cost, 1))
        with self.loop(self.parameters[1], self.parameters[2]) as unit:
            yield self.unravel(unit, extents)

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

    def offset(self, point: Sequence[Index], strides: Sequence[Dim], start: Dim = 0) -> Index:
        total = self.size(start)
        for index, stride in zip(point, strides, strict=True):
            if stride != 0 and not (isinstance(index, int) and index == 0):
                total = index * self.size(stride) + total
        return total

    def block(self, number: Index, size: Dim, extent: Dim) -> tuple[Index, Index]:
        """The start and the length of a block of an axis. The last one may be short."""
        start = number * self.size(size)
        if size == extent or (isinstance(size, int) and extent % size == 0):
            return start, self.size(size)
        return start, least(self.size(extent) - start, self.size(size))

    def each_vector(
        self,
        count: Index,
        body: Callable[[Index, Reg | None], None],
        lanes: int | None = None,
        whole: bool = False,
    ) -> None:
        """Call `body(position, mask)` for full vectors, with no mask, and then for what is left.

        `whole` promises that nothing is left.
        """
        lanes = lanes or self.lanes
        full = count if whole else count & -lanes
        if not isinstance(full, int) or full > lanes:
            with self.loop(0, full, lanes) as position:
                body(position, None)
        elif full:
            body(0, None)
        if isinstance(count, int) and count % lanes:
            body(full, self.first_lanes(count % lanes, lanes))
        elif isinstance(count, Reg) and not whole:
            with self.when(count > full):
                body(full, self.first_lanes(count - full, lanes))

    def within(self, index: Index, extent: Dim) -> Reg:
        """0 <= index < extent, in one unsigned comparison."""
        return self.index(index).view(U64) < self.index(self.size(extent)).view(U64)

    def first_lanes(self, count: Index, lanes: int) -> Reg:
        return self.vector(range(lanes), I32) < self.index(count).to(I32)

    def _argument(self, key: Buffer | Dim) -> Reg:
        if key not in self.arguments:
            with self.prologue():
                table = Pointer.at(self.parameters[0], I64, constant=True)
                self.arguments[key] = (table + len(self.arguments)).load()
        return self.arguments[key]
