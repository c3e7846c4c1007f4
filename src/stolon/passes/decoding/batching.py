"""Runs a graph that was built for one token on many, each at a position of its own, as JAX's `vmap` would.

Every value that depends on the token or its position gets a leading axis: that of the tokens, or 1 if they
all share it. An axis whose size depends on the position, as a mask's does, is *ragged*. It is padded to a
common length, and each rule sees to it that the padding reaches no element that counts.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from stolon.core.dims import Call, Dim, Expr, Shape, bounds, product, symbols_within
from stolon.core.dtypes import I64
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.ir.primitive import Kind
from stolon.ir.primitives.reductions import identity
from stolon.program.decoding import POSITION, Unbatchable, need


def ragged_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Expr)]


def keeps_ragged_axes(reshape: Node) -> bool:
    """Whether each stays an axis of its own, so that its length makes no difference."""

    def places(shape: Shape) -> list[tuple[Dim, Dim]]:
        return [(product(shape[:axis]), shape[axis]) for axis in ragged_axes(shape)]

    return places(reshape.inputs[0].shape) == places(reshape.output.shape)


class TokenBatch:
    """`shared` has the new form of each value that is the same for all tokens, and `rows` of each other."""

    def __init__(self, positions: Value, length: Dim, shared: dict[Value, Value]) -> None:
        self.builder, self.positions, self.length, self.shared = positions.builder, positions, length, shared
        self.rows: dict[Value, Value] = {}

    def add(self, node: Node) -> None:
        self.builder.enter(node.origin, "")
        need(node.primitive.kind is not Kind.HOST, f"{node.origin} runs in NumPy")
        need(all(x in self.shared or x in self.rows for x in node.inputs), f"{node.origin} reads a cache")
        if all(x in self.shared for x in node.inputs) and not any(symbols_within((*node.attrs.values(),))):
            (self.shared[node.output],) = self.builder.copy(node, [self.shared[x] for x in node.inputs])
            return
        name = "elementwise" if node.primitive.kind is Kind.ELEMENTWISE else node.op
        rule: Callable[..., Value] | None = getattr(self, f"_{name}", None)
        if rule is None:
            raise Unbatchable(f"{node.origin} cannot be batched")
        self.rows[node.output] = rule(node, **node.attrs)

    def __getitem__(self, value: Value) -> Value:
        """With a leading axis."""
        return self.rows[value] if value in self.rows else ops.unsqueeze(self.shared[value], 0)

    # The rules, by primitive

    def _elementwise(self, node: Node, **attrs: object) -> Value:
        return self.builder.emit(node.op, *(self[x] for x in node.inputs), **attrs)

    def _sizes(self, node: Node, dims: Shape, shape: Shape, dtype: object) -> Value:
        numbers = self._alike([self._number(dim, 2) for dim in dims])
        joined = ops.cast(ops.concat(numbers, 1), node.output.dtype)
        return ops.reshape(joined, (joined.shape[0], *shape))

    def _iota(self, node: Node, size: Dim) -> Value:
        return ops.iota(self.builder, self._padded(size), 1, 2)

    def _reshape(self, node: Node, shape: Shape) -> Value:
        need(keeps_ragged_axes(node), f"{node.origin} mixes the positions with another axis")
        x = self[node.inputs[0]]
        return ops.reshape(x, (x.shape[0], *map(self._padded, shape)))

    def _transpose(self, node: Node, order: Sequence[int]) -> Value:
        return ops.transpose(self[node.inputs[0]], [0, *(axis + 1 for axis in order)])

    def _broadcast(self, node: Node, shape: Shape) -> Value:
        x = self[node.inputs[0]]
        return ops.broadcast_to(x, (x.shape[0], *map(self._padded, shape)))

    def _slice(self, node: Node, starts: Shape, sizes: Shape, steps: Sequence[int]) -> Value:
        x = self[node.inputs[0]]
        for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
            x = self._narrowed(x, axis, start, size, step)
        return x

    def _concat(self, node: Node, axis: int) -> Value:
        size, parts = node.output.shape[axis], [self[x] for x in node.inputs]
        if isinstance(size, int):
            return ops.concat(self._alike(parts), axis + 1)
        joined, start = self._narrowed(parts[0], axis, 0, size, 1), node.inputs[0].shape[axis]
        for old, part in zip(node.inputs[1:], parts[1:], strict=True):
            is_earlier = self._counter(size, axis, part.rank) < self._number(start, part.rank)
            joined = ops.where(is_earlier, joined, self._narrowed(part, axis, -start, size, 1))
            start += old.shape[axis]
        return joined

    def _pad(self, node: Node, pads: tuple[tuple[Dim, Dim], ...]) -> Value:
        x, fill = node.inputs
        is_fixed = not any(symbols_within(pads)) and all(pads[i] == (0, 0) for i in ragged_axes(x.shape))
        need(is_fixed and fill in self.shared, f"{node.origin} pads the positions")
        return ops.pad(self[x], [(0, 0), *pads], self.shared[fill])

    def _gather(self, node: Node, axis: int) -> Value:
        x, *indices = node.inputs
        return self._picked(self[x], self._indices(x, indices, axis), axis)

    def _scatter(self, node: Node, axis: int, combine: str | None) -> Value:
        """Updates that are only padding go to one more row, which is then dropped."""
        old, old_updates, *old_indices = node.inputs
        first, *others = self._indices(old, old_indices, axis)
        x, updates, first = self._alike([self[old], self[old_updates], first, *others])[:3]
        extent, picked = x.shape[axis + 1], old_updates.shape[axis : axis + first.rank - 1]
        first = ops.where(first < 0, first + extent, first)
        for counts in self._counted(picked, range(len(picked))):
            first = ops.where(counts, first, extent)
        x = ops.pad(x, [(0, int(i == axis + 1)) for i in range(x.rank)])
        x, updates = ops.move_axis(x, 0, axis), ops.move_axis(updates, 0, axis)
        tokens = ops.iota(self.builder, x.shape[axis], 0, first.rank)
        x = ops.scatter(x, updates, tokens, first, *others, axis=axis, combine=combine)
        return ops.sliced(ops.move_axis(x, axis, 0), axis + 1, 0, extent)

    def _reduce(self, node: Node, combine: str, axes: Sequence[int]) -> Value:
        x = self[old := node.inputs[0]]
        for counts in self._counted(old.shape, axes):
            x = ops.where(counts, x, identity(combine, x.dtype))
        return ops.reduce(x, combine, [axis + 1 for axis in axes])

    def _cumulate(self, node: Node, combine: str, axis: int) -> Value:
        return ops.cumulate(self[node.inputs[0]], combine, axis + 1)

    def _softmax(self, node: Node, axis: int) -> Value:
        need(isinstance(node.output.shape[axis], int), f"{node.origin} is part of no attention that is known")
        return ops.softmax(self[node.inputs[0]], axis + 1)

    def _smallest(self, node: Node, k: Dim, axis: int) -> Value:
        need(not ragged_axes((k, node.inputs[0].shape[axis])), f"{node.origin} ranks the positions")
        return self._elementwise(node, k=k, axis=axis + 1)

    def _dot(self, node: Node) -> Value:
        need(isinstance(node.inputs[0].shape[-1], int), f"{node.origin} sums over the positions")
        return self._elementwise(node)

    def _packed_dot(self, node: Node, **attrs: object) -> Value:
        x, *weights = node.inputs
        return self.builder.emit(node.op, self[x], *(self.shared[part] for part in weights), **attrs)

    def _append_to_pages(self, node: Node, **attrs: object) -> Value:
        """These take a row for each token already, so the two leading axes become one."""
        pages, *others = node.inputs
        operands = [ops.squeeze(self[x], 1) for x in others]
        whole = len(operands) if node.op == "append_to_pages" else 4  # a mask may be shared
        operands[:whole] = self._alike(operands[:whole])
        return ops.unsqueeze(self.builder.emit(node.op, self.shared[pages], *operands, **attrs), 1)

    _paged_attention = _append_to_pages

    # What the rules share. Their axes are those of one token's value.

    def _padded(self, size: Dim) -> Dim:
        if isinstance(size, int):
            return size
        need(bounds(size - POSITION)[1] <= 1, f"an axis of {size} is longer than the text")
        return self.length

    def _number(self, dim: Dim, rank: int) -> Value:
        """Each token's value of a size."""

        def of_atom(atom: object) -> Value:
            if not isinstance(atom, Call):
                return ops.reshape(self.positions, (*self.positions.shape, *(1,) * (rank - 1)))
            left, right = self._number(atom.left, rank), self._number(atom.right, rank)
            if atom.function != "floordiv":
                return ops.apply(atom.function, left, right)
            need(min(bounds(atom.left)[0], bounds(atom.right)[0]) >= 0, f"{atom} may round downwards")
            return left / right

        terms = dim.terms if isinstance(dim, Expr) else [((), dim)]
        factors = [(atoms, ops.full(self.builder, (1,) * rank, factor, I64)) for atoms, factor in terms]
        return reduce(Value.__add__, (reduce(Value.__mul__, map(of_atom, atoms), x) for atoms, x in factors))

    def _counter(self, size: Dim, axis: int, rank: int) -> Value:
        return ops.iota(self.builder, self._padded(size), axis + 1, rank)

    def _counted(self, shape: Shape, axes: Iterable[int]) -> list[Value]:
        """For each of those axes that is ragged, a mask of what is no padding."""
        rank, ragged = len(shape) + 1, sorted({*axes} & {*ragged_axes(shape)})
        return [self._counter(shape[axis], axis, rank) < self._number(shape[axis], rank) for axis in ragged]

    def _alike(self, values: Sequence[Value]) -> list[Value]:
        """With one leading size."""
        (tokens,) = self.builder.broadcast_shape(*(x.shape[:1] for x in values))
        return [ops.broadcast_to(x, (tokens, *x.shape[1:])) for x in values]

    def _narrowed(self, x: Value, axis: int, start: Dim, size: Dim, step: int) -> Value:
        """What would lie outside `x` repeats its ends."""
        if (start, self._padded(size), step) == (0, x.shape[axis + 1], 1):
            return x
        if isinstance(start, int) and isinstance(size, int):
            return ops.sliced(x, axis + 1, start, size, step)
        index = self._number(start, 2) + self._counter(size, 0, 2) * step
        return self._picked(x, [ops.clip(index, 0, x.shape[axis + 1] - 1)], axis)

    def _indices(self, x: Value, indices: Sequence[Value], axis: int) -> list[Value]:
        results = []
        for old, extent in zip(indices, x.shape[axis:], strict=False):
            index = self[old]
            if isinstance(extent, Expr):  # whose end is not where the padding ends
                index = ops.where(index < 0, index + self._number(extent, index.rank), index)
            for counts in self._counted(old.shape, range(old.rank)):
                index = ops.where(counts, index, 0)
            results.append(index)
        return results

    def _picked(self, x: Value, indices: Sequence[Value], axis: int) -> Value:
        if x.shape[0] == 1:
            return ops.move_axis(ops.gather(ops.squeeze(x, 0), *indices, axis=axis), axis, 0)
        tokens = ops.iota(self.builder, x.shape[0], 0, indices[0].rank)
        return ops.move_axis(ops.gather(ops.move_axis(x, 0, axis), tokens, *indices, axis=axis), axis, 0)
