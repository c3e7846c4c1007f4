"""A graph as text, for people."""

import hashlib
from dataclasses import replace
from textwrap import indent

from stolon.ir.graph import Graph, Node, Value


def render(graph: Graph, *, exact: bool = False) -> str:
    """An `exact` text has digests of all constants, so it differs for any two computations."""
    names: dict[Value, str] = {}

    def define(values: tuple[Value, ...]) -> str:
        for value in values:
            names[value] = f"%{len(names)}"
        return ", ".join(f"{names[value]}: {value}" for value in values)

    def guards(label: str | None) -> list[str]:
        checks = graph.guards[label] if label is not None else []
        return [f"  guard {guard.left} {guard.relation} {guard.right}" for guard in checks]

    lines = [f"graph({define(graph.inputs)})", *guards("")]
    for node in graph.nodes:
        operands = [names[value] for value in node.inputs] + _attributes(node, exact)
        results = define(node.outputs) or node.label
        source = f"  # {node.origin}" if node.origin.op_type else ""  # an initializer has no node
        lines += [f"  {results} = {node.op}({', '.join(operands)}){source}", *guards(node.label)]
        if node.op == "recur":  # its body shares this graph's guards
            lines.append(indent(render(replace(node.attrs["body"], guards={"": []}), exact=exact), "    "))
    returned = (
        "(needs a run)" if graph.outputs is None else ", ".join(names[value] for value in graph.outputs)
    )
    return "\n".join([*lines, f"  return {returned}"])


def _attributes(node: Node, exact: bool) -> list[str]:
    if node.op == "constant":
        array = node.attrs["value"]
        if exact:
            content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            return [hashlib.sha256(content).hexdigest()]
        return [str(array.tolist()) if array.size <= 8 else "..."]
    if node.op == "recur":
        return [f"sequences={node.attrs['sequences']}"]
    return [f"{name}={attribute}" for name, attribute in node.attrs.items()]
