"""Which operators need ONNX's reference evaluator, and how a node is handed to it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx

from stolon.core.errors import ModelError
from stolon.frontend import registry, schemas
from stolon.frontend.containers import AnyValue, TypeHint, declared, hint_of, host, onnx_type
from stolon.frontend.nodes import operators_in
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


def check_operators(model: onnx.ModelProto) -> set[str]:
    """The operators that only the evaluator has. Refuses the model if there are any that nothing has."""
    evaluated, unknown = set(), set()
    for domain, op_type, opset in operators_in(model, model.graph.node):
        if registry.find(domain, op_type, opset):
            continue
        schema = schemas.schema_of(domain, op_type, opset)
        if schema and schemas.has_body(schema):
            continue
        if can_evaluate(domain, op_type, opset):
            evaluated.add(op_type)
        else:
            unknown.add(_label(domain, op_type, opset))
    if unknown:
        raise ModelError(f"unsupported operators: {', '.join(sorted(unknown))}")
    return evaluated


def _label(domain: str, op_type: str, opset: int) -> str:
    """The operator's name, and a hint if the fault lies with the model's opset."""
    name = f"{domain}.{op_type}" if domain else op_type
    if opset < 1:
        return f"{name} (the model imports no opset of {domain or 'ai.onnx'})"
    is_newer = onnx.defs.has(op_type, domain) and not onnx.defs.has(op_type, opset, domain)
    return f"{name} (which opset {opset} does not have yet)" if is_newer else name


def can_evaluate(domain: str, op_type: str, opset: int) -> bool:
    return (domain, op_type) in EVALUATED and onnx.defs.has(op_type, opset, domain)


def evaluate(
    builder: Builder, node: onnx.NodeProto, opsets: Mapping[str, int], inputs: Sequence[AnyValue]
) -> list[AnyValue]:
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
        [onnx.helper.make_value_info(name, onnx_type(hint_of(item))) for name, item in given.items()],
        [onnx.ValueInfoProto(name=name) for name in alone.output],
    )
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    whole = onnx.helper.make_model(graph, opset_imports=imports)
    results = [TypeHint()] * len(node.output)
    with suppress(onnx.shape_inference.InferenceError):
        results = [declared(info.type) for info in onnx.shape_inference.infer_shapes(whole).graph.output]
    dtypes = tuple(hint.dtype for hint in results)
    return host(
        builder, "fallback", list(given.values()), results, model=whole.SerializeToString(), dtypes=dtypes
    )
