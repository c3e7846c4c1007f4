"""The kernel of a tree ensemble. A unit is a block of rows, which goes through one tree after another.

A step of a *walk* has no branch and waits for two loads, so several walks are interleaved: a group of rows
in one tree, or a leftover row in a group of trees. Vector gathers took two to three times as long for that.
Small trees are *scanned*: a block's rows lie across the lanes, and each branch in turn moves those at it.
A row's votes are always joined in the trees' order, so its scores do not depend on the other rows.
"""

from collections.abc import Sequence

import numpy as np

from stolon.codegen.builder import arithmetic
from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, select, smaller
from stolon.codegen.cpu.classical.tree_tables import Scan, Tables, lay_out
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dims import Dim, ceil_div, maximum, minimum
from stolon.core.dtypes import F64, I64, U8, Array
from stolon.ir.forest import Forest

WALKS = 8  # at once. Each keeps its node in a register
MOST_GROUPS = 32  # of rows in a block
BLOCK_BYTES = 64 << 10  # of keys and totals, which every tree reads again
FEWEST_BLOCKS = 8  # for the threads to share
SCANNED_VECTORS = 4
BRANCHES_PER_LANE = 6  # an average tree with more is quicker to walk than to scan


def tree_ensemble(schedule: Schedule, rows: Lazy, *, forest: Forest, width: int, combine: str) -> Lazy:
    scores, rows = Lazy.empty(rows.dtype, (rows.shape[0], width)), schedule.store(rows, inner=1)
    schedule.launch("trees", _kernel, rows, scores, forest, width, combine)
    return scores


def _kernel(k: CpuKernel, rows: Lazy, scores: Lazy, forest: Forest, width: int, combine: str) -> None:
    count, lanes = rows.shape[0], k.target.lanes_for(rows.dtype)
    tables = lay_out(forest, width, combine, BRANCHES_PER_LANE * lanes)
    block = _Block(k, tables, rows, width, combine)
    cost = minimum(count, block.size) * len(forest.roots) * 16
    with k.share([ceil_div(count, block.size)], cost) as (unit,):
        first, length = map(k.index, k.block(unit, block.size, count))
        with k.loop(0, length * block.totals_pitch) as cell:
            block.totals[cell] = 0
        if tables.scan:
            grouped = select(length >= lanes, length, 0)
            with k.when(grouped > 0):
                block.scan(tables.scan, first, length)
            block.make_keys(first, grouped, length)
        else:
            grouped = length // WALKS * WALKS
            block.make_keys(first, 0, length)
            block.walk_rows(grouped)
        with k.loop(grouped, length) as row:
            block.walk_trees(row)
        with k.loop(0, length) as row, k.loop(0, width) as target:
            total = block.totals[row * block.totals_pitch + target]
            k.writes(scores.buffer)[(first + row) * width + target] = total.to(scores.dtype)


class _Block:
    """A row's totals are float64. For min and max, flags follow them that say which have had a vote."""

    def __init__(self, k: CpuKernel, tables: Tables, rows: Lazy, width: int, combine: str) -> None:
        self._k, self._tables, self._rows, self._combine = k, tables, rows, combine
        self._lanes, key = k.target.lanes_for(rows.dtype), tables.columns.origins.dtype
        self._trees, self._column_count = k.passed(len(tables.roots)), k.passed(len(tables.columns.features))
        self._roots, self._nodes = self._constant(tables.roots), self._constant(tables.nodes.view(U8))
        self._columns = [self._constant(np.pad(table, (0, self._lanes))) for table in tables.columns]
        self._weights, self._targets = map(self._constant, tables.votes)
        self._run_length, self._flags = tables.votes.weights.shape[1], width + 1
        self.totals_pitch = width + -width % self._run_length if combine == "add" else 2 * self._flags
        # Rounded up, so that forests which differ a little in their columns share the kernel's code.
        self._keys_pitch = len(tables.columns.features) // 16 * 16 + 16

        most = BLOCK_BYTES // (WALKS * (self._keys_pitch * key.itemsize + self.totals_pitch * F64.itemsize))
        groups = maximum(minimum(ceil_div(rows.shape[0], WALKS * FEWEST_BLOCKS), min(most, MOST_GROUPS)), 1)
        self.size: Dim = SCANNED_VECTORS * self._lanes if tables.scan else WALKS * groups
        self._keys = k.scratch(key, self.size * self._keys_pitch)
        self.totals = k.scratch(F64, minimum(self.size, rows.shape[0]) * self.totals_pitch)

    def make_keys(self, first: Reg, start: Index, stop: Reg) -> None:
        """Row by row, for walks."""
        k = self._k
        with k.loop(start, stop) as row:
            x, keys = k.element(self._rows, [first + row, 0]), self._keys_of(row)
            with k.loop(0, self._column_count, self._lanes) as column:
                features, origins, missing = ((table + column).load(self._lanes) for table in self._columns)
                (keys + column).store(_key(x.gather(features), origins, missing))
            keys[self._column_count] = 0

    def walk_rows(self, count: Reg) -> None:
        k = self._k
        with k.when(count > 0), k.loop(0, self._trees) as tree, k.loop(0, count, WALKS) as row:
            group = [self._keys_of(row) + i * self._keys_pitch for i in range(WALKS)]
            for i, run in enumerate(self._walk([self._roots[tree]] * WALKS, group)):
                self._vote(run, row + i)

    def walk_trees(self, row: Reg) -> None:
        k = self._k
        with k.loop(0, self._trees, WALKS) as tree:
            roots = [self._roots[smaller(tree + i, self._trees - 1)] for i in range(WALKS)]
            for i, run in enumerate(self._walk(roots, [self._keys_of(row)] * WALKS)):
                with k.when(tree + i < self._trees):
                    self._vote(run, row)

    def scan(self, scan: Scan, first: Reg, count: Reg) -> None:
        """The keys lie column by column here. Lanes past the last row repeat it."""
        k, lanes, size = self._k, self._lanes, SCANNED_VECTORS * self._lanes
        with k.loop(0, self._column_count) as column, k.loop(0, size, lanes) as row:
            feature, origin, missing = (table[column] for table in self._columns)
            sources = smaller(k.vector(range(lanes), I64) + row, count - 1)
            top = k.element(self._rows, [first, feature.to(I64)])
            x = top.gather(sources * k.size(self._rows.access.strides[0]))
            (self._keys + column * size + row).store(_key(x, origin, missing))
        branches, spans, reached = *map(self._constant, scan), k.scratch(self._keys.dtype, size)
        with k.loop(0, self._trees) as tree:
            root, end = spans[2 * tree], spans[2 * tree + 1]
            nodes = {at: k.variable(root.to(reached.dtype).splat(lanes)) for at in range(0, size, lanes)}
            with k.when(root >= 0), k.loop(root, end) as branch:
                number, column, threshold, low, high = (branches[5 * branch + i] for i in range(5))
                for start, node in nodes.items():
                    keys = (self._keys + column.to(I64) * size + start).load(lanes)
                    node.set(
                        select(node.get().equals(number), select(keys > threshold, high, low), node.get())
                    )
            for start, node in nodes.items():
                (reached + start).store(~node.get())
            with k.loop(0, count) as row:
                self._vote(reached[row].to(I64), row)

    def _walk(self, roots: Sequence[Reg], rows: Sequence[CpuPointer]) -> list[Reg]:
        """The first run of the leaf that each row of keys reaches from its root."""
        nodes = [self._k.variable(root) for root in roots]
        with self._k.repeat() as leave_if:
            jumps = self._k.index(0)
            for variable, keys in zip(nodes, rows, strict=True):
                node = variable.get()
                is_above = keys[self._field(node, "column").to(I64)] > self._field(node, "threshold")
                jump = self._field(node, "jump").to(I64)
                variable.set(node + jump + is_above.to(I64))
                jumps |= jump
            leave_if(jumps.equals(0))
        return [self._field(variable.get(), "threshold").to(I64) for variable in nodes]

    def _vote(self, first: Reg, row: Reg) -> None:
        totals, targets = self.totals + row * self.totals_pitch, self._tables.votes.targets
        if targets.min() >= 0:
            self._join(first, totals + (self._targets[first].to(I64) if targets.any() else 0))
            return
        run = self._k.variable(first)
        with self._k.repeat() as leave_if:
            target = self._targets[run.get()].to(I64)
            self._join(run.get(), totals + select(target < 0, ~target, target))
            leave_if(target >= 0)
            run.set(run.get() + 1)

    def _join(self, run: Reg, totals: CpuPointer) -> None:
        weights = (self._weights + run * self._run_length).load(self._run_length).to(F64)
        joined = arithmetic.apply(self._combine, totals.load(self._run_length), weights)
        if self._combine != "add":
            joined = select(totals[self._flags] > 0, joined, weights)
            totals[self._flags] = 1
        totals.store(joined)

    def _keys_of(self, row: Index) -> CpuPointer:
        return self._keys + row * self._keys_pitch

    def _field(self, node: Reg, name: str) -> Reg:
        record = self._tables.nodes.dtype
        assert record.fields is not None
        dtype, offset = record.fields[name][:2]
        return (self._nodes + node * record.itemsize + offset).view(dtype).load()

    def _constant(self, table: Array) -> CpuPointer:
        return self._k.reads(Lazy.constant(table).buffer)


def _key(x: Reg, origin: Reg, missing: Reg) -> Reg:
    magnitude = abs(x).view(origin.dtype)
    return select(x.is_nan(), missing, select(x < 0, -magnitude, magnitude) - origin)
