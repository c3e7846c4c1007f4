"""Reductions with the elementwise work around them: sums, softmax and every kind of norm.

A unit is one row: it is swept once for each reduction, while it stays in the cache, and a last time
to write the result. If the swept axes are not the contiguous ones, a unit is a strip of rows instead.
The order of a sum depends on the shape alone.
"""

import functools
from collections.abc import Callable

from stolon.codegen.builder import arithmetic
from stolon.codegen.builder.values import Index, Reg, select
from stolon.codegen.cpu.kernel import CACHE_LINE, CpuKernel
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import likely
from stolon.codegen.expressions.terms import Apply, Buffer, Reduce, Term, accesses, reductions, walk
from stolon.core.dims import Dim, bounds, ceil_div, product
from stolon.core.dtypes import F32

BLOCK = 4096  # a longer axis is summed in blocks, which keeps the rounding error of a long sum small
LONG, PARTIALS = 192, 4  # a long loop adds to several results in turn, since one would wait for itself
ROWS_AHEAD = 16
FEWEST_STRIPS = 4
PLAIN = frozenset({"add", "sub", "mul", "div", "neg"})  # LLVM splits these at any width

_PointStep = Callable[[list[Index], Reg | None], None]


def reduction(k: CpuKernel, assignment: Assignment) -> None:
    work = assignment.in_sweep_order()
    swept, inner = dict(work.pair.sweep), len(work.shape) - 1
    grid = [1 if axis in swept else size for axis, size in enumerate(work.shape)]
    along_rows = inner in swept
    lanes = k.lanes * (1 if along_rows else _strip_vectors(work, k.lanes, grid))
    grid[inner] = 1 if along_rows else ceil_div(grid[inner], lanes)
    vectors = ceil_div(product(swept.values()) * (1 if along_rows else lanes), k.lanes)

    with k.overwriting(work.in_place()), k.share(grid, vectors * (work.cost + 4) + 64) as indices:
        mask = None
        if not along_rows:
            indices[inner], count = k.block(indices[inner], lanes, work.shape[inner])
            mask = None if work.shape[inner] % lanes == 0 else k.first_lanes(count, lanes)
        row = _Row(k, work, indices, lanes, mask)
        for term in reductions(work.value):
            row.reduce(term)
        row.write()


def _strip_vectors(work: Assignment, lanes: int, grid: list[Dim]) -> int:
    """Memory delivers neighbouring lines faster than single ones, and their sums run side by side."""
    is_plain = all(
        term.op in PLAIN if isinstance(term, Apply) else term.dtype == F32 for term in walk(work.value)
    ) and all(x.strides[-1] in (0, 1) for x in (work.destination, *accesses(work.value)))
    columns = work.shape[-1]
    if not (is_plain and isinstance(columns, int)):
        return 1
    room = columns * likely(product(grid[:-1])) // FEWEST_STRIPS
    return next((n for n in (4, 2) if columns % (n * lanes) == 0 and room >= n * lanes), 1)


class _Row:
    def __init__(
        self, k: CpuKernel, work: Assignment, indices: list[Index], lanes: int, mask: Reg | None
    ) -> None:
        self.k, self.work, self.indices, self.lanes, self.mask = k, work, indices, lanes, mask
        self.swept, self.inner = dict(work.pair.sweep), len(work.shape) - 1
        self.results: dict[Term | Buffer, Reg] = {}

    def reduce(self, term: Reduce) -> None:
        total = self._total(term, list(self.swept), self.indices)
        if self.inner in self.swept:
            total = arithmetic.across_lanes(term.combine, total)
        self.results[term] = total

    def write(self) -> None:
        lanes = 1 if self.work.shape[self.inner] == 1 else self.lanes

        def visit(axes: list[int], indices: list[Index], mask: Reg | None) -> None:
            if axes:
                extent = self.work.shape[axes[0]]
                self._along(axes[0], 0, self.k.size(extent), indices, lambda i, m: visit(axes[1:], i, m))
            else:
                VectorPoint(self.k, indices, lanes, mask, given=self.results).assign(self.work)

        visit([axis for axis in self.swept if self.work.shape[axis] != 1], self.indices, self.mask)

    def _total(self, term: Reduce, axes: list[int], indices: list[Index], mask: Reg | None = None) -> Reg:
        """A partial result for each loop, so that no single sum grows long."""
        k, combine = self.k, functools.partial(arithmetic.apply, term.combine)
        neutral = arithmetic.neutral(k, term.combine, term.dtype, self.lanes)
        if not axes:
            if self.inner not in self.swept:
                self._prefetch(term, indices)
            point = VectorPoint(k, indices, self.lanes, mask, given=self.results)
            value = point.value(term.operand).splat(self.lanes)
            return select(mask, value, neutral) if mask is not None and self.inner in self.swept else value

        def run(start: Index, count: Index) -> Reg:
            is_long = len(axes) == 1 and self.lanes == k.lanes and likely(self.swept[axes[0]]) >= LONG
            partials = [k.variable(neutral) for _ in range(PARTIALS if is_long else 1)]

            def add(point: list[Index], mask: Reg | None) -> None:
                inner = self._total(term, axes[1:], point, mask)
                oldest, *others = (x.get() for x in partials)
                for partial, value in zip(partials, [*others, combine(inner, oldest)], strict=True):
                    partial.set(value)

            self._along(axes[0], start, count, indices, add)
            # Joining opposite partials gives the same bits however far they have rotated. So a row that a
            # batch pads with zeros has the sum that it has alone.
            totals = [x.get() for x in partials]
            while half := len(totals) // 2:
                totals = list(map(combine, totals[:half], totals[half:]))
            return totals[0]

        extent = self.swept[axes[0]]
        if term.combine != "add" or bounds(extent)[1] <= BLOCK:
            return run(0, k.size(extent))
        total = k.variable(neutral)
        with k.loop(0, k.size(ceil_div(extent, BLOCK))) as block:
            total.set(run(*k.block(block, BLOCK, extent)) + total.get())
        return total.get()

    def _prefetch(self, term: Reduce, indices: list[Index]) -> None:
        """Down a column, the hardware does not see the next lines coming."""
        k, axis = self.k, max(self.swept)
        ahead = [*indices[:axis], indices[axis] + ROWS_AHEAD, *indices[axis + 1 :]]
        for access in accesses(term.operand):
            if access.buffer and not access.lookups and access.strides[-1] == 1 and access.strides[axis] != 0:
                start = k.element(access, ahead)
                for line in range(0, self.lanes, CACHE_LINE // access.dtype.itemsize):
                    (start + line).prefetch()

    def _along(self, axis: int, start: Index, count: Index, indices: list[Index], body: _PointStep) -> None:
        def at(position: Index) -> list[Index]:
            return [*indices[:axis], start + position, *indices[axis + 1 :]]

        if axis == self.inner:
            whole = self.swept[axis] % self.k.lanes == 0
            self.k.each_vector(count, lambda position, mask: body(at(position), mask), whole=whole)
        else:
            with self.k.loop(0, count) as position:
                body(at(position), self.mask)
