"""Reductions with the elementwise work around them: sums, softmax and every kind of norm.

A subgroup sweeps a row once for each reduction, and a last time to write the result. A few long rows
would leave most of a GPU idle, so those are reduced in parts first. No order of a sum depends on timing,
on the number of rows in a run, or on zeros that pad a row, so batching a request changes none of its bits.
"""

from collections.abc import Mapping
from dataclasses import replace

from stolon.codegen.builder import arithmetic
from stolon.codegen.builder.pointer import register_dtype
from stolon.codegen.builder.values import Index, Reg, least
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Apply, Buffer, Reduce, Term, reductions, replaced
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.point import ThreadPoint
from stolon.codegen.gpu.pointwise import pointwise
from stolon.codegen.gpu.subgroups import Subgroup, SubgroupLayout
from stolon.codegen.schedule.backend import AddLaunch
from stolon.core.dims import Dim, Shape, bounds, ceil_div, maximum, minimum, product

SHARE = 8  # elements for a thread, while its subgroup can still grow
LONG_SHARE = 64  # with more than this for each thread, another launch pays
PART_SHARE = 16  # elements for a thread in one chunk. A row's chunks are dealt out to its parts in turn
BLOCK = 256  # a thread sums in blocks, which keeps the rounding error of a long sum small
BUSY_GROUPS, MOST_GROUPS = 256, 1024


def reduction(launch: AddLaunch, assignment: Assignment, largest_group: int) -> None:
    work = assignment.in_sweep_order()
    if not _is_worth_parting(work, _layout(work, largest_group)):
        launch("reduction", _whole_rows, work)
    elif _is_one_total(work):
        [term] = reductions(work.value)
        partials = _in_parts(launch, work, term, largest_group)
        _finish(launch, Lazy(work.shape, replaced(work.pair.term, term, partials.term), partials.sweep))
    else:
        while pending := reductions(work.value):
            term = pending[0]
            partials = _in_parts(launch, work, term, largest_group)
            totals = Lazy.empty(term.dtype, partials.shape)
            _finish(launch, Assignment.of(partials, totals).pair)
            work = Assignment(replace(work.pair, term=replaced(work.pair.term, term, totals.term)))
        launch("pointwise", pointwise, Assignment(Lazy(work.shape, work.pair.term)))


def _row_shape(work: Assignment) -> Shape:
    swept = dict(work.pair.sweep)
    return tuple(1 if axis in swept else size for axis, size in enumerate(work.shape))


def _length(work: Assignment) -> Dim:
    return product(size for _, size in work.pair.sweep)


def _layout(work: Assignment, largest_group: int) -> SubgroupLayout:
    along_rows = len(work.shape) - 1 in dict(work.pair.sweep)
    written = product(work.shape[axis] for axis, _ in work.pair.sweep)
    longest = _length(work) if bounds(written)[1] <= bounds(_length(work))[1] else written
    return SubgroupLayout.of(product(_row_shape(work)), longest, SHARE, along_rows, largest_group)


def _is_one_total(work: Assignment) -> bool:
    return work.shape == _row_shape(work) and len(reductions(work.value)) == 1


def _is_worth_parting(work: Assignment, layout: SubgroupLayout) -> bool:
    """A length that is not known is parted only if that takes just one more launch."""
    length = _length(work)
    if bounds(layout.groups)[0] >= BUSY_GROUPS or bounds(length)[1] <= layout.size * LONG_SHARE:
        return False
    return _is_one_total(work) or (isinstance(length, int) and length > 4 * layout.size * LONG_SHARE)


def _in_parts(launch: AddLaunch, work: Assignment, term: Reduce, largest_group: int) -> Lazy:
    """Launch what reduces parts of each row. Gives the reduction that remains."""
    layout, shape, dtype = _layout(work, largest_group), _row_shape(work), register_dtype(term.dtype)
    chunks = ceil_div(_length(work), layout.size * PART_SHARE)
    parts = maximum(minimum(chunks, MOST_GROUPS // max(bounds(layout.groups)[0], 1)), 1)
    axis = work.pair.sweep[-1][0]
    spread = tuple(parts if other == axis else size for other, size in enumerate(shape))
    partials = Lazy.empty(dtype, spread).access

    def write(k: GpuKernel) -> None:
        row = _Row(k, work, parts)
        total, indices = row.total(term), list(row.indices)
        indices[axis] = row.subgroup.part
        with k.when(row.subgroup.has_row & k.index(row.subgroup.member).equals(0)):
            ThreadPoint(k, indices).write(partials, total)

    launch("reduction", write)
    return Lazy(shape, Apply(term.dtype, "cast", (Reduce(dtype, term.combine, partials),)), ((axis, parts),))


def _finish(launch: AddLaunch, pair: Lazy) -> None:
    launch("reduction", _whole_rows, Assignment(pair).in_loop_order(list(range(len(pair.shape)))))


def _whole_rows(k: GpuKernel, work: Assignment) -> None:
    with k.overwriting(work.in_place()):
        row = _Row(k, work)
        for term in reductions(work.value):
            row.results[term] = row.total(term)
        row.write()


class _Row:
    def __init__(self, k: GpuKernel, work: Assignment, parts: Dim = 1) -> None:
        self.k, self.work, self.parts = k, work, parts
        self.subgroup = Subgroup(k, _layout(work, k.largest_group), parts)
        self.indices = k.unravel(self.subgroup.row, _row_shape(work))
        self.results: dict[Term | Buffer, Reg] = {}

    def total(self, term: Reduce) -> Reg:
        """Over this subgroup's part of the row."""
        k, subgroup, swept, length = self.k, self.subgroup, dict(self.work.pair.sweep), _length(self.work)
        neutral = arithmetic.neutral(k, term.combine, term.dtype)
        is_parted, is_sum = self.parts != 1, term.combine == "add" and neutral.is_float
        chunk = subgroup.size * (PART_SHARE if is_parted else BLOCK)

        def run(start: Index, stop: Index) -> Reg:
            so_far = k.variable(neutral)
            with k.loop(start, stop, subgroup.size) as position:
                value = self._point(position, swept).value(term.operand)
                so_far.set(arithmetic.apply(term.combine, so_far.get(), value))
            return so_far.get()

        total = k.variable(neutral)
        with k.when(subgroup.has_row):
            if is_parted or (is_sum and bounds(length)[1] > chunk):
                first = subgroup.part * chunk + subgroup.member
                with k.loop(first, k.size(length), k.size(self.parts) * chunk) as start:
                    own = run(start, least(start + chunk, k.size(length)))
                    total.set(arithmetic.apply(term.combine, total.get(), own))
            else:
                total.set(run(subgroup.member, k.size(length)))
        return subgroup.total(term.combine, total.get())

    def write(self) -> None:
        k, subgroup, work = self.k, self.subgroup, self.work
        extents = {axis: work.shape[axis] for axis, _ in work.pair.sweep}
        with (
            k.when(subgroup.has_row),
            k.loop(subgroup.member, k.size(product(extents.values())), subgroup.size) as position,
        ):
            self._point(position, extents).assign(work)

    def _point(self, position: Index, extents: Mapping[int, Dim]) -> ThreadPoint:
        along = dict(zip(extents, self.k.unravel(position, list(extents.values())), strict=True))
        indices = [along.get(axis, index) for axis, index in enumerate(self.indices)]
        return ThreadPoint(self.k, indices, given=self.results)
