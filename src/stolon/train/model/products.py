"""Finds a model's linear layers, however they are spelled: float, packed, or on integers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
from onnx.helper import get_attribute_value, make_node, make_tensor

from stolon.core.dtypes import F32, DType
from stolon.frontend.model_file import dtype_of
from stolon.train.model.exporters import module_of
from stolon.train.model.inventory import Inventory, graphs_in
from stolon.train.model.names import module_path

_FLOAT = ("MatMul", "Gemm", "FusedMatMul")
_PACKED = ("MatMulNBits", "MatMulBnb4")
_CONVERSIONS = ("Cast", "DequantizeLinear", "QuantizeLinear")
_HUGE = 1e30
_NO_AXES = make_tensor("", onnx.TensorProto.INT64, [0], [])


class LinearLayer(NamedTuple):
    names: list[str]  # the best comes first
    identity: object  # which all calls of one layer share
    x: str
    last: onnx.NodeProto  # that gives its float result
    shape: tuple[int, int]  # its inputs and outputs
    dtype: DType
    alpha: float = 1
    is_x_transposed: bool = False


class _IntegerProduct(NamedTuple):
    """Dynamically quantised."""

    x: str
    weights: list[str]  # as DequantizeLinear takes them
    bias: str
    last: onnx.NodeProto


def linear_layers(inventory: Inventory) -> Iterator[LinearLayer]:
    shape: tuple[int, ...]
    for node in inventory.nodes:
        if len(node.input) < 2 or not node.output:
            continue
        settings, x, last, weight = _settings(node), node.input[0], node, node.input[1]
        if node.op_type in _PACKED and len(node.input) > 2 and node.input[2] in inventory.stored:
            shape = settings.get("K", 0), settings.get("N", 0)
            dtype = dtype_of(inventory.stored[node.input[2]].data_type)
        elif integer := _as_integer_product(inventory, node):
            x, last, shape, dtype = integer.x, integer.last, tuple(inventory.stored[weight].dims), F32
        elif node.op_type in _FLOAT and (matrix := _float_matrix(inventory, node)):
            shape, dtype = matrix
        else:
            continue
        if len(shape) == 2 and min(shape) > 0:
            stem = weight.removesuffix(".weight")
            names = [name for name in (module_path(node), stem, node.name, weight) if name]
            alpha, is_x_transposed = settings.get("alpha", 1), bool(settings.get("transA"))
            identity = weight, path_to_weight(inventory, node)[1], module_of(node), alpha
            yield LinearLayer(names, identity, x, last, shape, dtype, alpha, is_x_transposed)


def path_to_weight(inventory: Inventory, node: onnx.NodeProto) -> tuple[list[str], bool]:
    """The values that a float matmul's right side is a view of, and whether the last is [outputs, inputs]."""
    if node.op_type not in _FLOAT:
        return [], False
    return _views(inventory, node.input[1], bool(_settings(node).get("transB")))


def compute_in_floats(inventory: Inventory) -> bool:
    """Lets gradients pass quantisers, by leaving activations unrounded. Returns whether there were any."""
    replacements: dict[str, list[onnx.NodeProto]] = {}
    for node in inventory.nodes:
        source = inventory.producers.get(node.input[0]) if node.input else None
        if node.op_type == "DequantizeLinear" and source and source.op_type == "QuantizeLinear":
            if source.input[0] not in inventory.stored:
                replacements[node.output[0]] = _clipped(inventory, source, node)
        elif len(node.input) > 1 and (integer := _as_integer_product(inventory, node)):
            result = integer.last.output[0]
            weights, product = (inventory.new_name(f"{result}.{part}") for part in ("weights", "product"))
            replacements[result] = [
                make_node("DequantizeLinear", integer.weights, [weights]),
                make_node("MatMul", [integer.x, weights], [product], node.name),
                make_node("Sum", [product, *filter(None, [integer.bias])], [result]),
            ]
    for graph in reversed(list(graphs_in(inventory.graph))):
        for index, node in reversed(list(enumerate(graph.node))):
            if nodes := replacements.get("".join(node.output[:1])):
                del graph.node[index]
                for added in reversed(nodes):
                    graph.node.insert(index, added)
    return bool(replacements)


def _clipped(inventory: Inventory, quantiser: onnx.NodeProto, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """A quantiser's range stays, since converters fold a Relu into it.

    The bounds are what huge numbers come back as.
    """
    x, result, nodes = quantiser.input[0], node.output[0], []

    def emit(operator: str, *operands: str, like: onnx.NodeProto | None = None, **settings: Any) -> str:
        nodes.append(make_node(operator, operands, [inventory.new_name(f"{result}.range")], **settings))
        nodes[-1].attribute.extend(like.attribute if like else ())
        return str(nodes[-1].output[0])

    is_single = all(name in inventory.stored and not inventory.stored[name].dims for name in node.input[1:])
    shape = emit("Constant", value=_NO_AXES) if is_single else emit("Shape", x)
    for operator, end in (("Max", -_HUGE), ("Min", _HUGE)):
        far = emit("ConstantOfShape", shape, value=make_tensor("", onnx.TensorProto.FLOAT, [1], [end]))
        levels = emit("QuantizeLinear", far, *quantiser.input[1:], like=quantiser)
        x = emit(operator, x, emit("DequantizeLinear", levels, *node.input[1:], like=node))
    nodes[-1].output[0] = result
    return nodes


def _as_integer_product(inventory: Inventory, node: onnx.NodeProto) -> _IntegerProduct | None:
    inputs, quantiser = [*node.input, *[""] * 6], inventory.producers.get(node.input[0])
    if inputs[1] not in inventory.stored:
        return None
    if node.op_type == "DynamicQuantizeMatMul":
        return _IntegerProduct(inputs[0], inputs[1:4], inputs[4], node)
    if not quantiser or quantiser.op_type != "DynamicQuantizeLinear":
        return None
    if node.op_type == "MatMulIntegerToFloat":
        return _IntegerProduct(quantiser.input[0], [inputs[1], inputs[3], inputs[5]], inputs[6], node)
    cast = _only_reader(inventory, node, "Cast") if node.op_type == "MatMulInteger" else None
    last = cast and _only_reader(inventory, cast, "Mul")
    for scales in map(inventory.producers.get, last.input if last else ()):
        if last and scales and scales.op_type == "Mul" and quantiser.output[1] in scales.input:
            scale = scales.input[scales.input[0] == quantiser.output[1]]
            return _IntegerProduct(quantiser.input[0], [inputs[1], scale, inputs[3]], "", last)
    return None


def _only_reader(inventory: Inventory, node: onnx.NodeProto, operator: str) -> onnx.NodeProto | None:
    reads = inventory.readers[node.output[0]]
    return reads[0].node if len(reads) == 1 and reads[0].node.op_type == operator else None


def _float_matrix(inventory: Inventory, node: onnx.NodeProto) -> tuple[tuple[int, ...], DType] | None:
    """The shape and the type of a right side that is stored, perhaps in another type."""
    is_rearranged = any(x.i for x in node.attribute if x.name.startswith(("transA", "transBa")))
    if node.op_type == "FusedMatMul" and is_rearranged:
        return None
    (*_, name), is_transposed = path_to_weight(inventory, node)
    code = 0
    while (source := inventory.producers.get(name)) and source.op_type in _CONVERSIONS:
        settings, scale = _settings(source), inventory.stored.get("".join(source.input[1:2]))
        code = code or settings.get("to") or settings.get("output_dtype") or (scale.data_type if scale else 0)
        (*_, name), is_transposed = _views(inventory, source.input[0], is_transposed)
    if (tensor := inventory.stored.get(name)) is None:
        return None
    return tuple(tensor.dims)[:: -1 if is_transposed else 1], dtype_of(code or tensor.data_type)


def _views(inventory: Inventory, name: str, is_transposed: bool) -> tuple[list[str], bool]:
    path = [name]
    while (node := inventory.producers.get(path[-1])) and node.op_type in ("Identity", "Transpose"):
        is_transposed ^= node.op_type == "Transpose" and _settings(node).get("perm") != [0, 1]
        path.append(node.input[0])
    return path, is_transposed


def _settings(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
