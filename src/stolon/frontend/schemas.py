"""What the standard says of a node. It is asked only when no operator could lower it, to name the cause."""

from collections.abc import Mapping, Sequence

import onnx

from stolon.core.errors import ModelError
from stolon.frontend.containers import Datum
from stolon.frontend.functions import schema_of
from stolon.frontend.structure import has_graph
from stolon.ir.graph import Value
from stolon.ir.origin import Origin


def check_form(node: onnx.NodeProto, opsets: Mapping[str, int], origin: Origin) -> None:
    """Its attributes, and its numbers of inputs and outputs."""
    if has_graph(node):
        return  # the checker would miss the outer names that a subgraph reads
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(opsets)
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        raise ModelError(f"{origin} is invalid: {str(error).splitlines()[0]}") from None


def type_fault(node: onnx.NodeProto, opset: int, inputs: Sequence[Datum]) -> str | None:
    """The first input of a type that the operator does not take."""
    if (schema := schema_of(node, opset)) is None:
        return None
    for formal, given in zip(schema.inputs, inputs, strict=False):
        if isinstance(given, Value):
            name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(given.dtype)).lower()
            if f"tensor({name})" not in formal.types:
                return f"the input {formal.name!r} cannot have the type {name}"
    return None
