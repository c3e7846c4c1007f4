"""What the standard says of an operator that has no lowering for a node: its body, or the node's fault."""

from collections.abc import Mapping, Sequence

import onnx

from stolon.core.errors import ModelError
from stolon.frontend.containers import AnyValue, hint_of, onnx_type
from stolon.frontend.nodes import subgraphs
from stolon.ir.graph import Value
from stolon.ir.origin import Origin
from stolon.ir.primitive import Mismatch


def check_form(node: onnx.NodeProto, opsets: Mapping[str, int], origin: Origin) -> None:
    """Its attributes, and its numbers of inputs and outputs."""
    if subgraphs(node.attribute):
        return  # the checker would miss the outer names that a subgraph reads
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(opsets)
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        raise ModelError(f"{origin} is invalid: {str(error).splitlines()[0]}") from None


def type_fault(node: onnx.NodeProto, opset: int, inputs: Sequence[AnyValue]) -> str | None:
    """The first input of a type that the operator does not take."""
    if (schema := schema_of(node.domain, node.op_type, opset)) is None:
        return None
    for formal, given in zip(schema.inputs, inputs, strict=False):
        if isinstance(given, Value):
            name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(given.dtype)).lower()
            if f"tensor({name})" not in formal.types:
                return f"the input {formal.name!r} cannot have the type {name}"
    return None


def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    key = op_type, opset, domain
    return onnx.defs.get_schema(*key) if 0 < opset < 2**31 and onnx.defs.has(*key) else None


def has_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.function_opset_versions or schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]


def standard_function(
    node: onnx.NodeProto, opset: int, inputs: Sequence[AnyValue]
) -> onnx.FunctionProto | None:
    """The standard's body for this node, if it has one for these attributes and types."""
    schema = schema_of(node.domain, node.op_type, opset)
    if schema is None or not has_body(schema):
        return None

    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [onnx_type(hint_of(item)).SerializeToString() for item in inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                nearest(versions), node.SerializeToString(), types
            )
        except (onnx.shape_inference.InferenceError, ValueError) as error:
            raise Mismatch(str(error).removeprefix("[ShapeInferenceError] ")) from error
    else:
        data = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))  # type: ignore[attr-defined]
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function if function.node else None
