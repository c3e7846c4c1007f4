"""Tensors that have not been computed yet. A view changes the strides of every leaf, and costs nothing."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from stolon.codegen.expressions.terms import Access, Buffer, Term, accesses, map_accesses, varies_along
from stolon.core.dims import REMEMBERED, Dim, Expr, Shape, evaluate, exact_quotient, product, symbols_in
from stolon.core.dtypes import U8, Array, DType
from stolon.ir.window import Window
from stolon.storage.pieces import contiguous


@dataclass(frozen=True, slots=True)
class Lazy:
    """`term` at every point of `shape`.

    If the term holds reductions, `sweep` gives the axes that they run over, with their extents. On those
    axes `shape` is either 1 or, once the result has been broadcast back as in a norm, the extent.
    """

    shape: Shape
    term: Term
    sweep: tuple[tuple[int, Dim], ...] = ()

    @staticmethod
    def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Lazy:
        """A whole buffer, whose axes lie in `order`, outermost first."""
        strides: list[Dim] = [0] * len(shape)
        step: Dim = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], step = 0 if shape[axis] == 1 else step, step * shape[axis]
        return Lazy(shape, Access(buffer, 0, tuple(strides)))

    @staticmethod
    def empty(dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> Lazy:
        return Lazy.dense(Buffer(dtype, product(shape)), shape, order)

    @staticmethod
    def constant(array: Array) -> Lazy:
        return Lazy.dense(Buffer(array.dtype, array.size, lambda: array), array.shape)

    @property
    def dtype(self) -> DType:
        return self.term.dtype

    @property
    def is_stored(self) -> bool:
        return isinstance(self.term, Access) and self.term.buffer is not None and not self.term.lookups

    @property
    def access(self) -> Access:
        assert isinstance(self.term, Access)
        return self.term

    @property
    def buffer(self) -> Buffer:
        assert self.access.buffer is not None
        return self.access.buffer

    @property
    def is_constant(self) -> bool:
        if not self.is_stored or self.buffer.contents is None:
            return False
        return all(isinstance(dim, int) for dim in (self.access.offset, *self.access.strides, *self.shape))

    def array(self) -> Array:
        """The elements of a constant."""
        assert self.buffer.contents is not None
        whole, start = self.buffer.contents(), typical(self.access.offset)
        shape = [typical(size) for size in self.shape]
        if self.is_dense() and whole.squeeze().shape == tuple(size for size in shape if size != 1):
            return whole.reshape(shape)
        strides = [typical(stride) * whole.itemsize for stride in self.access.strides]
        memory = contiguous(whole).reshape(-1).view(U8)
        return np.ndarray(shape, whole.dtype, memory, start * whole.itemsize, strides)

    def is_dense(self) -> bool:
        """Whether this is the whole of a buffer, in C order."""
        return (
            self.is_stored
            and (self.access.offset, product(self.shape)) == (0, self.buffer.count)
            and self.access.strides == Lazy.dense(self.buffer, self.shape).access.strides
        )

    def transpose(self, order: Sequence[int]) -> Lazy:
        viewed = self._restrided(tuple(self.shape[i] for i in order), lambda s: tuple(s[i] for i in order))
        sweep = tuple(sorted((order.index(axis), size) for axis, size in self.sweep))
        return Lazy(viewed.shape, viewed.term, sweep)

    def broadcast(self, shape: Shape) -> Lazy:
        return Lazy(shape, self.term, self.sweep)

    def slice(self, starts: Shape, sizes: Shape, steps: Sequence[int]) -> Lazy:
        def cut(access: Access) -> Access:
            offset = access.offset + sum(a * b for a, b in zip(starts, access.strides, strict=True))
            axes = zip(sizes, access.strides, steps, strict=True)
            strides = tuple(0 if size == 1 else stride * step for size, stride, step in axes)
            return replace(access, offset=offset, strides=strides)

        return Lazy(sizes, map_accesses(self.term, cut))

    def narrow(self, axis: int, start: Dim, size: Dim) -> Lazy:
        starts = tuple(start if i == axis else 0 for i in range(len(self.shape)))
        return self.slice(starts, (*self.shape[:axis], size, *self.shape[axis + 1 :]), [1] * len(starts))

    def windows(self, window: Window) -> Lazy:
        shape = (*self.shape[:2], *window.positions(self.shape[2:]), *window.sizes)

        def unfold(strides: Shape) -> Shape:
            axes = zip(shape, window.unfolded(strides), strict=True)
            return tuple(0 if size == 1 else stride for size, stride in axes)

        return self._restrided(shape, unfold)

    def reshape(self, shape: Shape) -> Lazy | None:
        """None if strides cannot express it."""
        groups = reshape_groups(self.shape, shape)
        if not all(self.can_merge(*pair) for old, _ in groups for pair in pairwise(old)):
            return None

        def regroup(strides: Shape) -> Shape:
            result: list[Dim] = [0] * len(shape)
            for old, new in groups:
                step = strides[old[-1]] if old else 0
                for axis in reversed(new):
                    result[axis], step = step, step * shape[axis]
            return tuple(result)

        return self._restrided(shape, regroup)

    def can_merge(self, outer: int, inner: int) -> bool:
        extent = dict(self.sweep).get(inner, self.shape[inner])
        return all(a.strides[outer] == a.strides[inner] * extent for a in accesses(self.term))

    def natural_order(self) -> list[int]:
        """The axes, outermost first, as the largest operand has them. That carries a layout along a model."""
        best: list[int] = [0] * len(self.shape)
        best_rank = (0, False)
        for access in accesses(self.term):
            if access.buffer is not None:
                steps = [_typical_step(access, axis) for axis in range(len(self.shape))]
                rank = (sum(map(bool, steps)), access.buffer.contents is None)
                best, best_rank = (steps, rank) if rank > best_rank else (best, best_rank)
        for axis, step in enumerate(best):  # an axis that does not move stays behind its neighbour
            best[axis] = step or (best[axis - 1] if axis else max(best))
        return sorted(range(len(self.shape)), key=lambda axis: -best[axis])

    def _restrided(self, shape: Shape, change: Callable[[Shape], Shape]) -> Lazy:
        return Lazy(
            shape, map_accesses(self.term, lambda a: Access(a.buffer, a.offset, change(a.strides), a.lookups))
        )


def typical(dim: Dim) -> int:
    """A value for ordering strides. It is large, so that no axis vanishes after a few strided layers."""
    return dim if isinstance(dim, int) else _typical(dim)


@lru_cache(REMEMBERED)
def _typical(dim: Expr) -> int:
    return evaluate(dim, defaultdict(lambda: 1 << 20))


@lru_cache(REMEMBERED)
def likely(dim: Dim) -> int:
    """A value for choosing kernels. An input's first axis is often a batch of 1, and its others are long."""
    return evaluate(dim, {name: 1 if re.fullmatch(r"in\d+\.0", name) else 1024 for name in symbols_in(dim)})


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Runs of old axes, each with the run of new ones that holds the same elements. Size 1 is left out."""
    before, after = _long_axes(old), _long_axes(new)
    groups: list[tuple[list[int], list[int]]] = []
    i = j = 0
    while i < len(before) and j < len(after):
        left, right = i + 1, j + 1
        while (have := _span(old, before[i:left])) != (want := _span(new, after[j:right])):
            if right < len(after) and (left == len(before) or exact_quotient(have, want) is not None):
                right += 1
            elif left < len(before):
                left += 1
            else:
                break  # the products are equal only by a guard
        groups.append((before[i:left], after[j:right]))
        i, j = left, right
    if any(_span(old, a) != _span(new, b) for a, b in groups) or i < len(before) or j < len(after):
        pairs = list(zip(before, after, strict=False))
        if len(before) == len(after) and sum(old[a] != new[b] for a, b in pairs) == 1:
            return [([a], [b]) for a, b in pairs]  # one size under another name
        return [(before, after)]
    return groups


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _span(shape: Shape, axes: Iterable[int]) -> Dim:
    return product(shape[axis] for axis in axes)


def _typical_step(access: Access, axis: int) -> int:
    looked_up = (lookup.stride for lookup in access.lookups if varies_along(lookup.position, axis))
    return abs(typical(access.strides[axis])) or max(
        (abs(typical(stride)) for stride in looked_up), default=0
    )
