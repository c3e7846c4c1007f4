"""Which operators need ONNX's reference evaluator, and how a node is handed to it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import onnx

from stolon.core.errors import ModelError
from stolon.frontend import functions, registry
from stolon.frontend.containers import Datum, Guess, declared, guess_of, host, onnx_type
from stolon.frontend.model_file import ModelFile
from stolon.frontend.structure import subgraphs
from stolon.ir.graph import Builder

# The tests hold each to the standard's cases. The evaluator has many more, and gets some of those wrong.
EVALUATED = frozenset(
    {
        ("", "DequantizePacked"),
        ("", "ImageDecoder"),
        ("ai.onnx.preview.training", "Adagrad"),
        ("ai.onnx.preview.training", "Adam"),
        ("ai.onnx.preview.training", "Momentum"),
    }
)


def survey(model: onnx.ModelProto) -> set[str]:
    """The operators that only the evaluator has. Refuses the model if there are any that nothing has."""
    needy, unknown = set(), set()
    for domain, op_type, opset in set(_operators_in(model)):
        if registry.find(domain, op_type, opset):
            continue
        schema = functions.schema_of(onnx.NodeProto(domain=domain, op_type=op_type), opset)
        if schema and functions.has_body(schema):
            continue
        if can_evaluate(domain, op_type, opset):
            needy.add(op_type)
        else:
            unknown.add(_label(domain, op_type, opset))
    if unknown:
        raise ModelError(f"unsupported operators: {', '.join(sorted(unknown))}")
    return needy


def _label(domain: str, op_type: str, opset: int) -> str:
    """The operator's name, and a hint if the fault lies with the model's opset."""
    name = f"{domain}.{op_type}" if domain else op_type
    if opset < 1:
        return f"{name} (the model imports no opset of {domain or 'ai.onnx'})"
    is_newer = onnx.defs.has(op_type, domain) and not onnx.defs.has(op_type, opset, domain)
    return f"{name} (which opset {opset} does not have yet)" if is_newer else name


def _operators_in(model: onnx.ModelProto) -> Iterator[tuple[str, str, int]]:
    """Of every node that the graph reaches, through subgraphs and calls."""
    local, outermost = functions.local_functions(model), functions.opsets_of(model)
    called: set[tuple[str, str, str]] = set()
    pending: list[tuple[Iterable[onnx.NodeProto], dict[str, int]]] = [(model.graph.node, outermost)]
    while pending:
        nodes, opsets = pending.pop()
        for node in nodes:
            pending += [
                (graph.node, opsets) for attribute in node.attribute for graph in subgraphs(attribute)
            ]
            key = functions.callee(node)
            if key not in local:
                yield key[0], node.op_type, opsets.get(key[0], 0)
            elif key not in called:
                called.add(key)
                pending.append((local[key].node, outermost | functions.opsets_of(local[key])))


def can_evaluate(domain: str, op_type: str, opset: int) -> bool:
    return (domain, op_type) in EVALUATED and onnx.defs.has(op_type, opset, domain)


def evaluate(
    builder: Builder,
    model: ModelFile,
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    inputs: Sequence[Datum],
) -> list[Datum]:
    given = {f"in{index}": inputs[index] for index, name in enumerate(node.input) if name}
    alone = onnx.helper.make_node(
        node.op_type,
        [f"in{index}" if name else "" for index, name in enumerate(node.input)],
        [f"out{index}" for index in range(len(node.output))],
        domain=node.domain,
    )
    alone.attribute.extend(node.attribute)
    graph = onnx.helper.make_graph(
        [alone],
        "fallback",
        [onnx.helper.make_value_info(name, onnx_type(guess_of(datum))) for name, datum in given.items()],
        [onnx.ValueInfoProto(name=name) for name in alone.output],
    )
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    whole = onnx.helper.make_model(graph, opset_imports=imports)
    results = [Guess()] * len(node.output)
    with suppress(onnx.shape_inference.InferenceError):
        results = [declared(info.type) for info in onnx.shape_inference.infer_shapes(whole).graph.output]
    dtypes = tuple(guess.dtype for guess in results)
    return host(
        builder, "fallback", list(given.values()), results, model=whole.SerializeToString(), dtypes=dtypes
    )
