"""Cuts a paged decoder's graph into parts, each of which keeps the pages of its own layers."""

from dataclasses import replace

from stolon.core.dims import symbol
from stolon.core.dtypes import I64
from stolon.core.ports import Port, Signature
from stolon.ir.assumptions import Assumptions
from stolon.ir.cache_layer import CacheLayer
from stolon.ir.graph import Builder, Graph, Node, Value
from stolon.program.decoding import HELD, LOGITS


class DecoderSteps:
    """The nodes that depend on the tokens or the cache, in order. The others are repeated where needed."""

    def __init__(self, graph: Graph) -> None:
        assert graph.outputs is not None
        ids, _, _, pages, _ = graph.inputs
        self.graph, self.nodes = graph, list[Node]()
        self.made: dict[Value, int] = {}  # by which step
        for node in graph.nodes:
            if any(x in self.made or x in (ids, pages) for x in node.inputs):
                self.made[node.output] = len(self.nodes)
                self.nodes.append(node)
        self.last_read = {
            x: step for step, node in enumerate(self.nodes) for x in node.inputs if x in self.made
        }
        self.last_read[graph.outputs[0]] = len(self.nodes)

    def taken(self, span: range) -> list[Value]:
        """From earlier parts."""
        reads = (x for step in span for x in self.nodes[step].inputs)
        return [*dict.fromkeys(x for x in reads if self.made.get(x, span.start) < span.start)]

    def given(self, span: range) -> list[Value]:
        return [x for step in span if self.last_read[x := self.nodes[step].output] >= span.stop]

    def port(self, value: Value) -> Port:
        name = LOGITS if self.last_read[value] == len(self.nodes) else f"value {self.made[value]}"
        return Port(name, value.dtype, tuple(x if isinstance(x, int) else None for x in value.shape))

    def layers(self, span: range) -> tuple[dict[CacheLayer, CacheLayer], int]:
        """Each one's place in a page that has only those of the span, and the bytes of such a page."""
        moved, end = {}, 0
        for layer in dict.fromkeys(filter(None, (self.nodes[step].attrs.get("layer") for step in span))):
            moved[layer] = replace(layer, offset=end)
            end = moved[layer].end
        return moved, end

    def signature(self, span: range, whole: Signature) -> Signature:
        inputs = *whole.inputs, HELD, *map(self.port, self.taken(span))
        return replace(whole, inputs=inputs, outputs=tuple(map(self.port, self.given(span))))

    def part(self, span: range) -> Graph:
        builder, (layers, _) = Builder(Assumptions()), self.layers(span)
        new = {x: builder.input(x.dtype, x.shape) for x in self.graph.inputs}
        builder.input(I64, (symbol(f"in{len(new)}.0"),))  # `HELD`, which only the worker reads
        new |= {x: builder.input(x.dtype, x.shape) for x in self.taken(span)}
        for node in self.graph.nodes:
            if node.op != "input" and self.made.get(node.output, span.start) in span:
                builder.enter(node.origin, "")
                if layer := node.attrs.get("layer"):
                    node = replace(node, attrs=node.attrs | {"layer": layers[layer]})  # noqa: PLW2901
                (new[node.output],) = builder.copy(node, [new[x] for x in node.inputs])
        return builder.finish([new[x] for x in self.given(span)])
