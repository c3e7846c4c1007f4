"""What must hold before a model is lowered: sound text, known opsets, an order, and a bounded size."""

import math
from collections.abc import Iterable, Sequence

import onnx

from stolon.core.errors import ModelError
from stolon.core.limits import MOST_AXES, MOST_ELEMENTS
from stolon.frontend import repairs
from stolon.frontend.nodes import Body, describe, subgraphs
from stolon.frontend.structure import check_extent, sort_nodes

OLDEST_OPSET = 7
_SERVED_EARLIER = ("Dropout", "Reshape")  # the only older forms that ONNX Runtime still runs


def validate(model: onnx.ModelProto) -> None:
    """Refuses a broken model. A sound one is repaired, and gets sorted nodes and one name for ai.onnx."""
    _check_body(model.graph, _opsets(model.opset_import))
    for function in model.functions:
        _check_text([function.name, function.domain, function.overload, *function.attribute])
        _respell_domain(function)
        opsets = _opsets([*model.opset_import, *function.opset_import])
        _check_body(function, opsets)
        for default in function.attribute_proto:
            _check_attribute(default, opsets)
    repairs.import_used_domains(model)
    repairs.mend_initialized_inputs(model.graph)
    for body in (model.graph, *model.functions):
        for name, user in sort_nodes(body).items():
            raise ModelError(f"{user} needs {name!r}, which nothing produces")
    check_extent(model)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    versions = {_respell_domain(entry): entry.version for entry in imports}
    _check_text(versions)
    return versions


def _respell_domain(item: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    if item.domain == "ai.onnx":
        item.domain = ""
    return item.domain


def _check_body(body: Body, opsets: dict[str, int]) -> None:
    if isinstance(body, onnx.GraphProto):
        _check_declarations(body)
    else:
        _check_text([*body.input, *body.output])
    for node in body.node:
        repairs.decode_name(node)
        _check_text([node.op_type, node.domain, node.overload, *node.input, *node.output])
        if (domain := _respell_domain(node)) in opsets:
            _check_opset(domain, node.op_type, opsets[domain])
        try:
            for attribute in node.attribute:
                _check_attribute(attribute, opsets)
        except UnicodeDecodeError as error:
            raise ModelError(f"{describe(node)} has an attribute that is not valid UTF-8") from error
    if isinstance(body, onnx.GraphProto):
        repairs.adopt_clashing_constants(body)


def _check_declarations(graph: onnx.GraphProto) -> None:
    for info in (*graph.input, *graph.output, *graph.value_info):
        _check_text([info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim)])
    for info in graph.input:  # exporters write a free size as -1 too
        _check_sizes(info.name, [max(dim.dim_value, 0) for dim in info.type.tensor_type.shape.dim])
    _check_tensors(graph.initializer, graph.sparse_initializer)


def _check_attribute(attribute: onnx.AttributeProto, opsets: dict[str, int]) -> None:
    _check_text([attribute.name, attribute.ref_attr_name])
    if attribute.type in (attribute.INT, attribute.INTS, attribute.FLOAT):
        return
    if attribute.type == attribute.UNDEFINED and not attribute.ref_attr_name:
        raise ModelError(f"the attribute {attribute.name!r} has no type")
    b" ".join([attribute.s, *attribute.strings[:]]).decode()
    _check_tensors([attribute.t, *attribute.tensors], [attribute.sparse_tensor, *attribute.sparse_tensors])
    for graph in subgraphs([attribute]):
        _check_body(graph, opsets)


def _check_tensors(dense: Iterable[onnx.TensorProto], sparse: Sequence[onnx.SparseTensorProto]) -> None:
    for whole in sparse:
        _check_sizes(whole.values.name, whole.dims)
    for tensor in (*dense, *(part for whole in sparse for part in (whole.values, whole.indices))):
        _check_text([tensor.name, *(entry.value for entry in tensor.external_data)])
        _check_sizes(tensor.name, tensor.dims)


def _check_sizes(name: str, sizes: Sequence[int]) -> None:
    if len(sizes) > MOST_AXES:
        raise ModelError(f"the tensor {name!r} has {len(sizes)} axes; the limit is {MOST_AXES}")
    if any(size < 0 for size in sizes):
        raise ModelError(f"the tensor {name!r} has a negative size: {list(sizes)}")
    if math.prod(filter(None, sizes)) > MOST_ELEMENTS:
        raise ModelError(
            f"the tensor {name!r} has the shape {list(sizes)}; the limit is {MOST_ELEMENTS:,} elements"
        )


def _check_text(texts: Iterable[str | bytes]) -> None:
    for text in texts:
        if isinstance(text, bytes):  # which is how protobuf hands over a string that it cannot decode
            raise ModelError(f"the model is damaged: {text[:80]!r} is not valid UTF-8")


def _check_opset(domain: str, op_type: str, version: int) -> None:
    newest = repairs.newest_opsets().get(domain)
    if newest is not None and version > newest:
        raise ModelError(
            f"the model uses opset {version} of {domain or 'ai.onnx'}, and the newest known is {newest}: "
            "export it for an older opset, or upgrade onnx and Stolon"
        )
    if domain == "" and version < OLDEST_OPSET and _had_another_form(op_type, version):
        raise ModelError(
            f"the model uses {op_type} from opset {version}, and the oldest supported is {OLDEST_OPSET}: "
            "upgrade it with onnx.version_converter"
        )


def _had_another_form(op_type: str, version: int) -> bool:
    if op_type in _SERVED_EARLIER or not onnx.defs.has(op_type, OLDEST_OPSET):
        return False
    return bool(onnx.defs.get_schema(op_type, OLDEST_OPSET).since_version > version)
