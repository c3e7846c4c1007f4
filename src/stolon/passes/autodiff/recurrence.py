"""Backpropagation through time.

Only the states' gradients have to go step by step, in a `recur` of their own. Everything else is done for
all steps at once: the forward matmuls that a step needs again, and the gradients of the other operands.
"""

from collections.abc import Callable, Mapping, Sequence

from stolon.core.dims import Dim
from stolon.ir import ops
from stolon.ir.graph import Builder, Graph, Node, Value
from stolon.ir.primitive import Kind
from stolon.ir.recurrence import recur
from stolon.passes.autodiff import elementwise, indexing, matmul, reductions
from stolon.passes.autodiff.rule import zeros_like
from stolon.passes.autodiff.sweep import no_gradient, pull_back
from stolon.passes.simplify import reshaped

_Copy = Callable[[Builder, Node, Sequence[Value]], Value]
_STEP_RULES = elementwise.RULES | indexing.RULES | reductions.RULES | matmul.RULES


def through_time(node: Node, g: Value, wanted: Sequence[bool]) -> list[Value | None]:
    body: Graph = node.attrs["body"]
    count, steps = len(body.outputs or ()), g.shape[1] - 1
    first_fixed = count + node.attrs["sequences"]
    states = [ops.sliced(_row(node.output, index), 0, 0, steps) for index in range(count)]
    fixed = [ops.unsqueeze(x, 0) for x in node.inputs[first_fixed:]]
    stacked = [*states, *node.inputs[count:first_fixed], *fixed]

    histories = _state_gradients(node, stacked, [_row(g, index) for index in range(count)])
    found: list[Value | None] = [None] * len(wanted)
    found[:count] = (_row(history, 0) for history in histories)
    if others := [position for position in range(count, len(wanted)) if wanted[position]]:
        seeds = [ops.sliced(history, 0, 1, steps) for history in histories]
        backward, _ = _backward(g.builder, body, stacked, seeds, others, _copy_for_all_steps)
        values = _replayed(g.builder, backward, dict(zip(backward.inputs, [*stacked, *seeds], strict=True)))
        for position, result in zip(others, backward.outputs or (), strict=True):
            found[position] = reshaped(values[result], node.inputs[position].shape)
    return found


def _state_gradients(node: Node, stacked: Sequence[Value], direct: Sequence[Value]) -> list[Value]:
    """The whole gradient of each state's history, from the `direct` one that its other readers give it."""
    body, builder, steps = node.attrs["body"], direct[0].builder, direct[0].shape[0] - 1
    count, first_fixed = len(direct), len(direct) + node.attrs["sequences"]
    backward, inner = _backward(builder, body, body.inputs, body.outputs, range(count), _copy)
    forward = _replayed(builder, body, dict(zip(body.inputs, stacked, strict=True)), _copy_for_all_steps)

    stepped = dict(zip(backward.inputs[:first_fixed], stacked, strict=False))
    matmuls = (step.output for step in body.nodes if step.op == "dot")
    stepped |= {inner[x]: ops.broadcast_to(forward[x], (steps, *x.shape)) for x in matmuls}
    fixed = dict(zip(backward.inputs[first_fixed:], node.inputs[first_fixed:], strict=False))
    sequences = [*(ops.sliced(x, 0, 0, steps) for x in direct), *stepped.values()]

    def step(*later: Value, **named: Value) -> list[Value]:
        given = list(named.values())
        known = dict(
            zip([*stepped, *fixed, *backward.inputs[-count:]], [*given[count:], *later], strict=True)
        )
        values = _replayed(later[0].builder, backward, known)
        return [values[result] + own for result, own in zip(backward.outputs or (), given, strict=False)]

    histories = recur(
        step,
        [_row(x, steps) for x in direct],
        {f"sequence{index}": ops.flip(x, 0) for index, x in enumerate(sequences)},
        {f"fixed{index}": x for index, x in enumerate(fixed.values())},
    )
    return [ops.flip(history, 0) for history in histories]


def _backward(
    outer: Builder,
    body: Graph,
    operands: Sequence[Value],
    seeds: Sequence[Value],
    positions: Sequence[int],
    copy: _Copy,
) -> tuple[Graph, dict[Value, Value]]:
    """A graph from the body's operands and its results' gradients to the gradients at `positions`.

    Also returns what each of the body's values is in that graph.
    """
    builder = Builder(outer.assume)
    builder.origin = outer.origin
    inputs, gs = ([builder.input(x.dtype, x.shape) for x in values] for values in (operands, seeds))
    values = _replayed(builder, body, dict(zip(body.inputs, inputs, strict=True)), copy)
    results = [ops.broadcast_to(values[x], g.shape) for x, g in zip(body.outputs or (), gs, strict=True)]
    wrt = [inputs[position] for position in positions]
    found = pull_back(_STEP_RULES, list(zip(results, gs, strict=True)), wrt)
    return builder.finish([g or zeros_like(ops.widen(x)) for x, g in zip(wrt, found, strict=True)]), values


def _copy(builder: Builder, node: Node, operands: Sequence[Value]) -> Value:
    return builder.copy(node, operands)[0]


def _copy_for_all_steps(builder: Builder, node: Node, operands: Sequence[Value]) -> Value:
    """Every value has a first axis for the steps, which is 1 if it is the same in all."""
    if node.primitive.kind is Kind.SOURCE:
        return ops.unsqueeze(_copy(builder, node, operands), 0)
    if node.primitive.kind is Kind.ELEMENTWISE or node.op == "dot":
        return _copy(builder, node, operands)
    (steps,), attrs = builder.broadcast_shape(*(x.shape[:1] for x in operands)), node.attrs
    match node.op:
        case "reshape" | "broadcast":
            attrs = {"shape": (steps, *attrs["shape"])}
        case "transpose":
            attrs = {"order": (0, *(axis + 1 for axis in attrs["order"]))}
        case "slice":
            firsts = {"starts": 0, "sizes": steps, "steps": 1}
            attrs = {name: (first, *attrs[name]) for name, first in firsts.items()}
        case "reduce":
            attrs = attrs | {"axes": tuple(axis + 1 for axis in attrs["axes"])}
        case _:
            raise no_gradient(node, f"has no gradient for the {node.op} in its step")
    return builder.emit(node.op, *operands, **attrs)


def _replayed(
    builder: Builder, graph: Graph, known: Mapping[Value, Value], copy: _Copy = _copy
) -> dict[Value, Value]:
    """The graph's values in `builder`. Those that are `known`, such as its inputs, are not computed."""
    values = dict(known)
    for node in graph.nodes:
        if node.output not in values:
            values[node.output] = copy(builder, node, [values[x] for x in node.inputs])
    return values


def _row(x: Value, index: Dim) -> Value:
    return reshaped(ops.sliced(x, 0, index, 1), x.shape[1:])
