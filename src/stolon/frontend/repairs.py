"""Mends the faults of a file that ONNX Runtime overlooks, where there is no doubt what the file means."""

from collections import Counter
from functools import cache

import onnx

from stolon.frontend.nodes import nodes_in


def import_used_domains(model: onnx.ModelProto) -> None:
    """One that is used and not imported has its newest opset."""
    functions = {(function.domain, function.name) for function in model.functions}
    for body in (model.graph, *model.functions):
        imports = [*model.opset_import, *(body.opset_import if isinstance(body, onnx.FunctionProto) else ())]
        used = {node.domain for node in nodes_in(body) if (node.domain, node.op_type) not in functions}
        for domain in sorted(used - {entry.domain for entry in imports}):
            model.opset_import.add(domain=domain, version=newest_opsets().get(domain, 1))


@cache
def newest_opsets() -> dict[str, int]:
    return {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}


def adopt_clashing_constants(graph: onnx.GraphProto) -> None:
    """A Constant that shares its name becomes an initializer, which may be repeated, or be an input too."""
    names = Counter(x.name for x in (*graph.input, *graph.initializer))
    names.update(name for node in graph.node for name in node.output)
    for index, node in reversed(list(enumerate(graph.node))):
        if (node.domain, node.op_type, len(node.output), len(node.attribute)) != ("", "Constant", 1, 1):
            continue
        if names[node.output[0]] > 1 and node.attribute[0].HasField("t"):
            node.attribute[0].t.name = node.output[0]
            graph.initializer.append(node.attribute[0].t)
            del graph.node[index]


def mend_initialized_inputs(graph: onnx.GraphProto) -> None:
    """Each is listed once, and one that is a bare name has the type of its initializer."""
    tensors, listed = {tensor.name: tensor for tensor in graph.initializer}, set()
    for index, info in reversed(list(enumerate(graph.input))):
        if info.name in listed:
            del graph.input[index]
        elif tensor := tensors.get(info.name):
            listed.add(info.name)
            if not info.type.WhichOneof("value"):
                info.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims))


def decode_name(node: onnx.NodeProto) -> None:
    """Nothing refers to a node's name, so one in another encoding does no harm."""
    name: str | bytes = node.name
    if isinstance(name, bytes):
        node.name = name.decode(errors="backslashreplace")
