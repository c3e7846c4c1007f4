"""The walk from results back to the values that they depend on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from stolon.core.dtypes import BOOL, BOX, is_float, is_native
from stolon.core.errors import ModelError
from stolon.ir.graph import Node, Value
from stolon.ir.origin import Origin
from stolon.ir.primitives.elementwise import ROUNDINGS
from stolon.passes.autodiff.rule import Gradient, Rule
from stolon.passes.autodiff.sums import total


def pull_back(
    rules: Mapping[str, Rule], seeds: Sequence[tuple[Value, Value]], wrt: Sequence[Value]
) -> list[Value | None]:
    """From pairs of a result and its gradient, the gradient of each of `wrt`, or None where it is zero."""
    builder = seeds[0][0].builder
    results = [result for result, _ in seeds]
    nodes = builder.finish(results).nodes
    varying, asked = _varying(nodes, wrt), set(wrt)
    _refuse_quantisers(nodes, results, varying)
    terms: defaultdict[Value, list[Gradient]] = defaultdict(list)
    for result, g in seeds:
        if result in varying:
            terms[result].append(g)
    found: dict[Value, Value] = {}
    origins: dict[Value, Origin] = {}  # of each value's first reader, which is credited with the sum
    callers_origin = builder.origin
    for node in reversed(nodes):
        reached = [value for value in node.outputs if value in terms]
        if not reached:
            continue
        wanted = [value in varying for value in node.inputs]
        builder.origin = node.origin.of_gradient()
        sums = {value: total(terms.pop(value), value.shape) for value in reached}
        found.update((value, g) for value, g in sums.items() if value in asked)
        if not any(wanted) or node.op in ROUNDINGS:
            continue
        if node.op not in rules:
            raise no_gradient(node, "has no gradient")
        gradients = rules[node.op](node, sums[node.outputs[0]], wanted)
        for value, gradient in zip(node.inputs, gradients, strict=False):
            if value in varying and gradient is not None:
                terms[value].append(gradient)
                origins[value] = builder.origin
    for value, remaining in terms.items():  # the graph's inputs
        builder.origin = origins.get(value, callers_origin)
        found[value] = total(remaining, value.shape)
    builder.origin = callers_origin
    return [found.get(value) for value in wrt]


def _varying(nodes: Sequence[Node], wrt: Sequence[Value]) -> set[Value]:
    """The values that a small change in `wrt` moves."""
    varying = set(wrt)
    for node in nodes:
        if node.op not in ROUNDINGS and not varying.isdisjoint(node.inputs):
            varying.update(
                x for x in node.outputs if is_float(x.dtype) or x.dtype.kind == "c" or x.dtype == BOX
            )
    return varying


def _refuse_quantisers(nodes: Sequence[Node], results: Sequence[Value], varying: set[Value]) -> None:
    """A model's own Round, Cast or comparison may be meant to stop the gradient. A quantiser never is."""
    reached = set(results)
    for node in reversed(nodes):
        if reached.isdisjoint(node.outputs):
            continue
        if _quantises(node):
            if not varying.isdisjoint(node.inputs):
                raise no_gradient(node, "quantises its input, so its gradient is zero almost everywhere")
        elif _rounds(node) or all(x.dtype == BOOL for x in node.outputs):
            continue
        reached.update(node.inputs)


def _rounds(node: Node) -> bool:
    is_truncation = node.op == "cast" and is_float(node.inputs[0].dtype) and node.output.dtype.kind in "iu"
    return node.op in ROUNDINGS or is_truncation


def _quantises(node: Node) -> bool:
    if node.op == "cast" and is_float(node.output.dtype):
        return not is_native(node.output.dtype)
    is_quantiser = node.origin.op_type.startswith(("DynamicQuantize", "Q"))  # QuantizeLinear, QGemm...
    return is_quantiser and _rounds(node)


def no_gradient(node: Node, reason: str) -> ModelError:
    return ModelError(
        f"{node.origin} lies between the trainable weights and the loss, and {reason}. "
        "Freezing the weights before it avoids this"
    )
