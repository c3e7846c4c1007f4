"""Operators that are graphs: a model's own functions, and the bodies that the standard gives."""

from collections.abc import Mapping, Sequence

import onnx

from stolon.frontend.containers import Datum, guess_of, onnx_type
from stolon.frontend.structure import subgraphs
from stolon.ir.primitive import Mismatch


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {entry.domain: entry.version for entry in owner.opset_import}


def local_functions(model: onnx.ModelProto) -> dict[tuple[str, str, str], onnx.FunctionProto]:
    """By what `callee` gives for a node that calls one."""
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def schema_of(node: onnx.NodeProto, opset: int) -> onnx.defs.OpSchema | None:
    key = node.op_type, opset, node.domain
    return onnx.defs.get_schema(*key) if 0 < opset < 2**31 and onnx.defs.has(*key) else None


def has_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.function_opset_versions or schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]


def standard_function(node: onnx.NodeProto, opset: int, inputs: Sequence[Datum]) -> onnx.FunctionProto | None:
    """The standard's body for this node, if it has one for these attributes and types."""
    schema = schema_of(node, opset)
    if schema is None or not has_body(schema):
        return None

    def fitting(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [onnx_type(guess_of(datum)).SerializeToString() for datum in inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                fitting(versions), node.SerializeToString(), types
            )
        except (onnx.shape_inference.InferenceError, ValueError) as error:
            raise Mismatch(str(error).removeprefix("[ShapeInferenceError] ")) from error
    else:
        data = schema.get_function_with_opset_version(fitting(schema.function_opset_versions))  # type: ignore[attr-defined]
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function if function.node else None


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The function's nodes, with the call's attributes in place of references to them."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    nodes = list(function.node)
    for index, node in enumerate(nodes):
        if any(attribute.ref_attr_name or list(subgraphs(attribute)) for attribute in node.attribute):
            nodes[index] = onnx.NodeProto()
            nodes[index].CopyFrom(node)
            _substitute(nodes[index], given)
    return nodes


def _substitute(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for index, attribute in reversed(list(enumerate(node.attribute))):
        if not attribute.ref_attr_name:
            for inner in (inner for graph in subgraphs(attribute) for inner in graph.node):
                _substitute(inner, given)
        elif attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        else:
            del node.attribute[index]
