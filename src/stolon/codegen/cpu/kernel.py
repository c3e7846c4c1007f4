"""The frame of every kernel: its arguments, its share of the work, and loops over vectors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.kernel import Kernel
from stolon.codegen.builder.llvm import CpuPointer, LlvmFunction
from stolon.codegen.builder.values import Index, Reg, least
from stolon.codegen.cpu import transcendental
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Access, Buffer, Lookup
from stolon.core.dims import Dim, ceil_div, maximum
from stolon.core.dtypes import F32, I32, I64, U8, DType

CACHE_LINE = 64
# Work is measured in vector instructions. Less than this is not worth handing to another thread.
SMALLEST_SHARE = 8192

VectorStep = Callable[[Index, Reg | None], None]


class CpuKernel(Kernel, LlvmFunction):
    """`kernel(arguments, first, last, scratch)` does the units of work from `first` up to `last`.

    It returns 0, or the number of the check that failed.
    """

    approximations = transcendental.APPROXIMATIONS

    def __init__(self, target: Target, family: str) -> None:
        Kernel.__init__(self, family)
        LlvmFunction.__init__(self, target, 4)
        self.lanes = target.lanes
        self.helpers: dict[str, tuple[int, Callable[[LlvmFunction], None]]] = {}
        self.in_scratch: dict[Buffer, Reg] = {}  # where those would start, of which only some rows exist

    def text(self, name: str) -> str:
        return self.finish(name).text

    def reads(self, buffer: Buffer) -> CpuPointer:
        if buffer in self.in_scratch:
            return self.writes(buffer)
        return CpuPointer.at(self._to_read(buffer), buffer.dtype, invariant=buffer not in self._in_step)

    def writes(self, buffer: Buffer) -> CpuPointer:
        address = self.in_scratch[buffer] if buffer in self.in_scratch else self._to_write(buffer)
        return CpuPointer.at(address, buffer.dtype)

    @contextmanager
    def overwriting(self, results: Mapping[Buffer, list[Buffer]]) -> Iterator[None]:
        in_memory = {source: own for source, own in results.items() if self.in_scratch.keys().isdisjoint(own)}
        with super().overwriting(in_memory):
            yield

    def element(self, tensor: Lazy | Access, point: Sequence[Index]) -> CpuPointer:
        """Where to read a stored tensor."""
        access = tensor.access if isinstance(tensor, Lazy) else tensor
        assert access.buffer is not None
        return self.reads(access.buffer) + self.offset(point, access.strides, access.offset)

    def scratch(self, dtype: DType, count: Dim) -> CpuPointer:
        """Memory that belongs to this thread for the length of the call."""
        start = self.scratch_bytes
        self.scratch_bytes = start + ceil_div(count * dtype.itemsize, CACHE_LINE) * CACHE_LINE
        return (CpuPointer.at(self.parameters[3], U8) + self.size(start)).view(dtype)

    def fail_if(self, stray: Reg, lookup: Lookup) -> None:
        self.return_if(stray, self._check_number(lookup))

    def call_helper(
        self, name: str, arguments: Sequence[Index], define: Callable[[LlvmFunction], None]
    ) -> None:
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

    def block(self, number: Index, size: Dim, extent: Dim) -> tuple[Index, Index]:
        """The start and the length of a block of an axis. The last one may be short."""
        start = number * self.size(size)
        if size == extent or (isinstance(size, int) and extent % size == 0):
            return start, self.size(size)
        return start, least(self.size(extent) - start, self.size(size))

    def even_block(self, number: Index, blocks: Dim, extent: Dim, multiple: int = 1) -> tuple[Index, Index]:
        """One of `blocks` whose lengths differ by at most a `multiple`."""
        parts, count = self.size(ceil_div(extent, multiple)), self.size(maximum(blocks, 1))
        start, stop = (edge * parts // count * multiple for edge in (number, number + 1))
        return start, least(stop, self.size(extent)) - start

    def each_vector(
        self, count: Index, body: VectorStep, lanes: int | None = None, whole: bool = False
    ) -> None:
        """Call `body(position, mask)` for full vectors, with no mask, and then for what is left.

        `whole` promises that nothing is left.
        """
        lanes = lanes or self.lanes
        whole = whole or lanes == 1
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

    def floats(self, value: float) -> Reg:
        """A whole vector of float32."""
        return self.constant(value, F32, self.lanes)

    def clear(self, start: CpuPointer, count: Index) -> None:
        """Writes zeros, up to a whole vector."""
        with self.loop(0, count, self.lanes) as position:
            start[position] = self.constant(0, start.dtype, self.lanes)

    def first_lanes(self, count: Index, lanes: int) -> Reg:
        return self.vector(range(lanes), I32) < self.index(count).to(I32)

    def _receive(self, number: int) -> Reg:
        with self.prologue():
            return CpuPointer.at(self.parameters[0], I64, invariant=True)[number]
