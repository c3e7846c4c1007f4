"""Lets a decoder's key-value caches grow in place, where its attention takes caches with spare rows.

GroupQueryAttention does: it clears the rows past those in use, pads the cache if it is too short, and
scatters the new rows into it. A caller who brings enough spare rows, all zero, needs only the scatter.
"""

from dataclasses import replace

from stolon.core.dims import Dim, maximum, symbol, symbols_in, symbols_within
from stolon.ir.graph import Graph, Node, Value
from stolon.passes.rewrite import Rewriter, rebuild, scalar

POSITIONS = 2  # the axis of a cache that grows


def grow_caches_in_place(graph: Graph) -> Graph:
    """With each such cache donated to its output, or unchanged if spare rows might change a result."""
    readers = graph.readers()
    pasts = {output: past for output in graph.outputs or () if (past := _past_of(output, readers[output]))}
    if not pasts or len(set(pasts.values())) < len(pasts):
        return graph
    padded = {output.node.inputs[0]: past for output, past in pasts.items()}

    def as_it_is(new: Rewriter, node: Node, *_: Value) -> Value | None:
        if (past := padded.get(node.output)) is None:
            return None
        room, needed = node.inputs[0].shape[POSITIONS], node.output.shape[POSITIONS]
        new.builder.assume.require_equal(needed, room, "the cache has no room for the new tokens")
        return new.builder.emit("reshape", new[past], shape=node.output.shape)

    assert graph.outputs is not None
    new = rebuild(graph, {"pad": [as_it_is]})
    result = new.builder.finish([new[output] for output in graph.outputs])
    donations = tuple((graph.inputs.index(x), graph.outputs.index(y)) for y, x in pasts.items())
    rooms = {f"in{position}.{POSITIONS}" for position, _ in donations}
    grown = {output.shape[POSITIONS] for output in pasts}
    if _reads_elsewhere(result, {new[y].node: new[x] for y, x in pasts.items()}, rooms):
        return graph
    if _decides_on(graph, rooms, grown):
        return graph
    return replace(result, donations=donations, has_spare_rows=True)


def _past_of(output: Value, readers: list[Node]) -> Value | None:
    """The input in `scatter(pad(where(position < used, input, 0)))`, padded to the rows that are read."""
    if output.op != "scatter" or output.rank != 4 or output.node.attrs["combine"] is not None:
        return None
    padded = output.node.inputs[0]
    if padded.op != "pad" or (cleared := padded.node.inputs[0]).op != "where":
        return None
    in_use, past, zero = cleared.node.inputs
    room, (*outer, (before, after), inner) = past.shape[POSITIONS], padded.node.attrs["pads"]
    if {*outer, inner} != {(0, 0)} or before != 0 or scalar(zero) != 0 or scalar(padded.node.inputs[1]) != 0:
        return None
    if in_use.op != "lt" or _unshaped(in_use.node.inputs[0]).op != "iota":
        return None
    is_positions = in_use.node.inputs[0].shape == (1, 1, room, 1)
    lengths_read = (reader.output.shape[POSITIONS] for reader in readers if reader.op == "slice")
    is_shortfall = any(after == maximum(total - room, 0) for total in lengths_read)
    past = _unshaped(past)
    return past if past.op == "input" and past.rank == 4 and is_positions and is_shortfall else None


def _reads_elsewhere(graph: Graph, scatters: dict[Node, Value], rooms: set[str]) -> bool:
    """Whether any other node reads an old cache, or a size that tells its room."""
    views = {scatter.inputs[0].node for scatter in scatters}
    olds = {*scatters.values(), *(view.output for view in views)}
    for node in graph.nodes:
        if node not in scatters and node not in views:
            named = symbols_within((*node.attrs.values(), *(value.shape for value in node.outputs)))
            if not olds.isdisjoint(node.inputs) or not rooms.isdisjoint(named):
                return True
    return False


def _decides_on(graph: Graph, rooms: set[str], grown: set[Dim]) -> bool:
    """Whether a guard says more of the rooms than that they are equal, and hold what they have grown to."""
    symbols = set(map(symbol, rooms))
    for guard in (guard for guards in graph.guards.values() for guard in guards):
        are_equal = guard.relation == "==" and {guard.left, guard.right} <= symbols
        fits = guard.relation == "<=" and guard.right in grown and not symbols_in(guard.left) & rooms
        if symbols_in(guard.left, guard.right) & rooms and not (are_equal or fits):
            return True
    return False


def _unshaped(value: Value) -> Value:
    return value.node.inputs[0] if value.op == "reshape" else value
