"""From a decoder's graph for one token to one for any tokens of any sequences, with a cache in pages."""

from typing import NamedTuple

import numpy as np

from stolon.core.dims import Expr, Shape, product, symbol
from stolon.core.dtypes import F32, I16, I64, DType, is_half
from stolon.ir import ops
from stolon.ir.assumptions import Assumptions
from stolon.ir.cache_layer import PAGE_LENGTH, CacheLayer
from stolon.ir.graph import Builder, Graph, Node, Value
from stolon.ir.primitive import Kind
from stolon.passes.decoding.batching import TokenBatch, keeps_ragged_axes, ragged_axes
from stolon.passes.rewrite import Rewriter, rebuild, scalar
from stolon.program.decoding import POSITION, Unbatchable, need

LOWEST = float(np.finfo(F32).min)


class PagedGraph(NamedTuple):
    graph: Graph  # with the inputs and the output of `paged_signature`
    page_bytes: int
    vocabulary_size: int


def paged_decoder(one_token: Graph, may_scale: bool = True) -> PagedGraph:
    """From the simplified result of `lower_one_token`. It may raise `Unbatchable`.

    `may_scale` allows a cache of int16, where matmuls round their activations.
    """
    _, *guards = one_token.guards[""]  # the first is the context's length
    need(not any(later for label, later in one_token.guards.items() if label), "a size depends on values")
    assumed = " and ".join(f"{guard.left} {guard.relation} {guard.right}" for guard in guards)
    need(not guards, f"it works in one way only while {assumed}")
    assert one_token.outputs is not None
    logits, *presents = one_token.outputs
    vocabulary_size = product(logits.shape)
    need(logits.shape[-1:] == (vocabulary_size,), "the logits are not one row")
    assert isinstance(vocabulary_size, int)
    pager = _Pager(dict(map(_cache, one_token.inputs[1:], presents)), may_scale)
    new = rebuild(one_token, {"attention": [pager.attend]})
    need(pager.layers, "no ordinary attention reads the cache")
    graph = new.builder.finish([ops.reshape(ops.cast(new[logits], F32), (vocabulary_size,))])
    return PagedGraph(_batched(graph), pager.page_bytes, vocabulary_size)


def _cache(past: Value, present: Value) -> tuple[Value, DType]:
    """The concatenation that `present` is, and the type in which the model keeps it."""
    grown = _unconverted(present)
    is_appended = grown.op == "concat" and [_unconverted(x) for x in grown.node.inputs[:-1]] == [past]
    need(is_appended and grown.shape[grown.node.attrs["axis"]] == POSITION + 1, "a cache does not just grow")
    need(present.dtype == past.dtype, "a cache changes its type")
    need(past.dtype == F32 or is_half(past.dtype), f"a cache is of {past.dtype}")
    return grown, past.dtype


def _unconverted(x: Value) -> Value:
    """Half floats are widened on the way in, and rounded again on the way out."""
    return x.node.inputs[0] if x.op == "cast" and F32 in (x.dtype, x.node.inputs[0].dtype) else x


class _Pager:
    """Replaces attention to a cache. The graph gains two inputs, the token's owner and the pages."""

    def __init__(self, caches: dict[Value, DType], may_scale: bool) -> None:
        self.layers: dict[tuple[Value, Value], CacheLayer] = {}  # some layers read another's keys and values
        self.page_bytes, self._caches, self._may_scale = 0, caches, may_scale
        self._table: list[Value] = []

    def attend(self, new: Rewriter, node: Node, queries: Value, *operands: Value) -> Value:
        (keys, key_dtype), (values, dtype) = (self._newest(new, x) for x in node.inputs[1:3])
        *batch, count, depth = queries.shape
        need(count == 1 and key_dtype == dtype, f"{node.origin} is no decoder's attention")
        need(node.inputs[1].shape[-1] == node.inputs[2].shape[-2] == POSITION + 1, "a cache lies crosswise")
        split = max((axis + 1 for axis, size in enumerate(keys.shape[:-2]) if size != 1), default=0)
        is_grouped = keys.shape[:-2] == values.shape[:-2] and keys.shape[:split] == (*batch[:split],)
        need(is_grouped, f"{node.origin} shares keys among heads that are not neighbours")
        heads, group, columns = product(batch[:split]), product(batch[split:]), values.shape[-1]
        if not (isinstance(heads, int) and isinstance(depth, int) and isinstance(columns, int)):
            raise Unbatchable(f"{node.origin} sums over the positions twice")

        builder = new.builder
        if not self._table:
            owner = builder.input(I64, (1,))
            self._table = [builder.input(I64, (1, 1)), owner, builder.sizes([POSITION])]
        pages, owner, position = self._table
        keys, values = ops.reshape(keys, (1, heads, depth)), ops.reshape(values, (1, heads, columns))
        if (keys, values) not in self.layers:
            if self._may_scale and dtype == F32 and _is_from_bytes(keys) and _is_from_bytes(values):
                dtype = I16
            self.layers[keys, values] = added = CacheLayer(self.page_bytes, heads, depth, columns, dtype)
            self.page_bytes = added.end
        layer = self.layers[keys, values]
        owner = builder.emit("append_to_pages", pages, owner, position, keys, values, layer=layer)

        def on_grid(x: Value) -> Value:
            if set(x.shape[:-1]) <= {1}:
                return ops.reshape(x, (1, 1, 1, x.shape[-1]))
            return ops.reshape(ops.broadcast_to(x, (*batch, 1, x.shape[-1])), (1, heads, group, x.shape[-1]))

        queries, others = ops.reshape(queries, (1, heads, group, depth)), [*map(on_grid, operands[2:])]
        start = _first_visible(node, others) or builder.constant([0], I64)
        result = builder.emit(
            "paged_attention", pages, owner, position, start, queries, *others, layer=layer, **node.attrs
        )
        return ops.reshape(result, node.output.shape)

    def _newest(self, new: Rewriter, view: Value) -> tuple[Value, DType]:
        """The token's own entry in a view of a cache, as float32, and the type in which that is kept."""
        node = view.node
        if view in self._caches:
            return ops.cast(new[node.inputs[1]], F32), self._caches[view]
        is_view = node.op in ("transpose", "broadcast") or (node.op == "reshape" and keeps_ragged_axes(node))
        need(is_view or node.op == "cast", f"{node.origin} changes a cache before attention reads it")
        entry, dtype = self._newest(new, node.inputs[0])
        if node.op == "cast":
            need(view.dtype in (F32, dtype), f"{node.origin} rounds a cache")
            return entry, dtype
        need(len(ragged_axes(view.shape)) == 1, f"{node.origin} repeats a cache for each position")
        attrs = node.attrs if node.op == "transpose" else {"shape": _of_one_position(view.shape)}
        return new.builder.emit(node.op, entry, **attrs), dtype


def _of_one_position(shape: Shape) -> Shape:
    return tuple(1 if isinstance(size, Expr) else size for size in shape)


def _is_from_bytes(x: Value) -> bool:
    """Whether the matmul that made it may round its activations to 8 bits, beside which 16 lose nothing."""
    pending, seen = [x], set()
    while pending:
        if (node := pending.pop().node).op == "packed_dot" and node.attrs["may_round"]:
            return True
        if node not in seen and (node.primitive.kind is not Kind.KERNEL or node.op == "concat"):
            seen.add(node)
            pending += node.inputs
    return False


def _first_visible(attention: Node, others: list[Value]) -> Value | None:
    """From a mask that comes last, and hides keys so well that they would get a weight of exactly 0."""
    last_step = attention.attrs["steps"][-1:]
    if last_step in ((("add", 0, 1),), (("add", 1, 1),)):
        visible = ~(others[-1] <= LOWEST)
    elif last_step == (("where", 1, 2),) and (scalar(others[-1]) or 0) <= LOWEST:
        visible = others[-2]
    else:
        return None
    if visible.shape != (1, 1, 1, POSITION + 1):
        return None
    keys = ops.iota(visible.builder, POSITION + 1, 3, 4)
    first = ops.reshape(ops.reduce(ops.where(visible, keys, POSITION + 1), "min", [3]), (1,))
    return ops.where(first <= POSITION, first, 0)


def _batched(graph: Graph) -> Graph:
    """What leads to no cache, as the end of the last layer, is computed only for the wanted tokens."""
    assert graph.outputs is not None
    (token, *_, owner, pages), (logits,) = graph.inputs, graph.outputs
    builder = Builder(Assumptions())
    ids, positions, owners = (builder.input(I64, (symbol("in0.0"),)) for _ in range(3))
    table = builder.input(I64, (symbol("in3.0"), symbol("in3.1")))
    wanted = builder.input(I64, (symbol("in4.0"),))
    length, shared = table.shape[1] * PAGE_LENGTH, {pages: table}

    every = TokenBatch(positions, length, shared)
    every.rows = {token: ops.unsqueeze(ids, 1, 2), owner: ops.unsqueeze(owners, 1)}
    appended = [node.output for node in graph.nodes if node.op == "append_to_pages"]
    for_caches = set(token.builder.finish(appended).nodes)
    for node in filter(for_caches.__contains__, graph.nodes):
        every.add(node)
    chosen = TokenBatch(ops.gather(positions, wanted), length, shared)
    for node in (node for node in graph.nodes if node not in for_caches):
        for x in filter(every.rows.__contains__, node.inputs):
            chosen.rows[x] = every[x] if every[x].shape[0] == 1 else ops.gather(every[x], wanted)
        chosen.add(node)
    return builder.finish([ops.broadcast_to(chosen[logits], (*wanted.shape, *logits.shape))])
