"""A lazy tensor together with the memory that it is written to: the body of one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import (
    Access,
    Apply,
    Buffer,
    Cursor,
    Term,
    accesses,
    children,
    cost,
    map_accesses,
    reductions,
)
from stolon.core.dims import Dim, Shape, exact_quotient, product


@dataclass(frozen=True)
class Assignment:
    """Destinations and their values alternate in one term, so that a change of loops applies to all alike."""

    pair: Lazy

    @staticmethod
    def of(value: Lazy, destination: Lazy) -> Assignment:
        return Assignment.of_several([value], [destination])

    @staticmethod
    def of_several(values: Sequence[Lazy], destinations: Sequence[Lazy]) -> Assignment:
        """Values of one shape, which must be elementwise if several. The first decides the order of loops."""
        sides = tuple(side.term for pair in zip(destinations, values, strict=True) for side in pair)
        term = Apply(values[0].dtype, "assign", sides)
        return Assignment(Lazy(destinations[0].shape, term, values[0].sweep))

    @property
    def stores(self) -> list[tuple[Access, Term]]:
        """Each destination with its value."""
        sides = children(self.pair.term)
        return list(zip(cast("tuple[Access, ...]", sides[::2]), sides[1::2], strict=True))

    @property
    def shape(self) -> Shape:
        return self.pair.shape

    @property
    def destination(self) -> Access:
        return self.stores[0][0]

    @property
    def value(self) -> Term:
        return self.stores[0][1]

    @property
    def cost(self) -> int:
        return sum(cost(value) + 1 for _, value in self.stores)

    def in_place(self) -> dict[Buffer, list[Buffer]]:
        """The buffers whose elements are read only where the same one is written, each with those results.

        A kernel with several results reads all of a point before it writes any of it.
        """
        results: dict[Buffer, list[Buffer]] = {}
        for destination, _ in self.stores:
            result = destination.buffer
            if result is not None and not isinstance(result, Cursor) and product(self.shape) == result.count:
                for source in self._read_in_step(destination, result):
                    results.setdefault(source, []).append(result)
        return results

    def _read_in_step(self, destination: Access, result: Buffer) -> list[Buffer]:
        if any(size != self.shape[axis] and destination.strides[axis] != 0 for axis, size in self.pair.sweep):
            return []  # a sweep may reach into another row

        def is_in_step(access: Access) -> bool:
            return not access.lookups and access.offset == 0 and access.strides == destination.strides

        reads = list(accesses(*(value for _, value in self.stores)))
        unfit = {result, *(access.buffer for access in reads if not is_in_step(access))}
        return [
            source
            for source in dict.fromkeys(access.buffer for access in reads if is_in_step(destination))
            if source is not None and source not in unfit and not isinstance(source, Cursor)
            if source.contents is None
            if (source.count, source.dtype.itemsize) == (result.count, result.dtype.itemsize)
        ]

    def in_loop_order(self, order: list[int]) -> Assignment:
        """With its axes in `order`, those of size 1 dropped, and neighbours merged where strides allow."""
        pair = self.pair.transpose(order)
        swept = dict(pair.sweep)
        runs: list[list[int]] = []
        for axis in (a for a, size in enumerate(pair.shape) if size != 1 or a in swept):
            last = runs[-1][-1] if runs else None
            if last is not None and (last in swept) == (axis in swept) and pair.can_merge(last, axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])

        def merge(access: Access) -> Access:
            return replace(access, strides=tuple(access.strides[run[-1]] for run in runs) or (0,))

        shape = tuple(product(pair.shape[axis] for axis in run) for run in runs) or (1,)
        sweep = tuple(
            (i, product(swept[axis] for axis in run)) for i, run in enumerate(runs) if run[0] in swept
        )
        return Assignment(Lazy(shape, map_accesses(pair.term, merge), sweep))

    def in_memory_order(self) -> Assignment:
        strides = self.destination.strides
        return self.in_loop_order(sorted(range(len(strides)), key=lambda axis: -abs(typical(strides[axis]))))

    def in_sweep_order(self) -> Assignment:
        """As the operand of its first reduction lies in memory."""
        return self.in_loop_order(Lazy(self.shape, reductions(self.value)[0].operand).natural_order())

    def over_matrix(self, source: Buffer, rows: Dim, columns: Shape) -> Assignment | None:
        """Rewritten to visit `source`, a dense matrix, in its own order; `columns` are then the last axes.

        That lets the kernel that would fill `source` do this work instead, on values still in its cache.
        None unless each element of `source` is read at exactly one point.
        """
        reads = [access for access in accesses(self.value) if access.buffer is source]
        if self.pair.sweep or any(a.lookups or a.offset != 0 or a.strides != reads[0].strides for a in reads):
            return None
        return self.as_matrix(reads[0].strides, rows, columns)

    def as_matrix(self, strides: Shape, rows: Dim, columns: Shape) -> Assignment | None:
        """Rewritten to visit a dense matrix, which it reaches through `strides`, in that one's order."""
        order: list[int] = []
        unused = [axis for axis, size in enumerate(self.shape) if size != 1]
        step: Dim = 1
        while unused:
            axis = next((axis for axis in unused if strides[axis] == step), None)
            if axis is None:
                return None
            order, step = [axis, *order], step * self.shape[axis]
            unused.remove(axis)
        if step != rows * product(columns):
            return None
        ordered = self.in_loop_order([axis for axis, size in enumerate(self.shape) if size == 1] + order).pair
        for count in reversed(range(len(ordered.shape) + 1)):
            outer = ordered.shape[:count]
            rest = exact_quotient(rows, product(outer))
            if rest is not None and (matrix := ordered.reshape((*outer, rest, *columns))) is not None:
                result = Assignment(matrix)
                return result if columns == (1,) or result.destination.strides[-1] == 1 else None
        return None
