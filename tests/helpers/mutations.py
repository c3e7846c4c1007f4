"""Damaged copies of small models. Most edits keep the file well formed, so that many reach the kernels."""

import random
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

ODD_NUMBERS = (0, 1, 2, 3, 7, -1, -2, -9, 64, 2**31, 2**45, 2**63 - 1, -(2**63))
ODD_FLOATS = (0.0, -1.0, 0.3, 2.5, 1e30, float("inf"), float("nan"))
ODD_NAMES = ("", "x", "y", "w", "Add", "Concat", "Gather", "Conv", "Reshape", "If", "axis", "?")
TYPES = (
    *("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "uint64", "bool"),
    *("complex64", object, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4),
)
WEIGHTS_FILE = "weights.bin"


class Mutant(NamedTuple):
    model: bytes
    weights: bytes  # the content of WEIGHTS_FILE
    feeds: dict

    def write(self, folder):
        (folder / "model.onnx").write_bytes(self.model)
        (folder / WEIGHTS_FILE).write_bytes(self.weights)
        return folder / "model.onnx"


def mutant(original, draw: random.Random, odds=None, keeps_ports=False):
    """One or two edits: to nodes and operands, to any field of the protobuf, or to its bytes.

    `odds` replaces those of some edits in `EDITS`.
    """
    odds = EDITS | (odds or {})
    model = onnx.ModelProto.FromString(original.model.SerializeToString())
    operands = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    tensors = {info.name for info in model.graph.input if info.type.HasField("tensor_type")}
    operands |= {name: np.asarray(original.feeds[name]) for name in original.feeds if name in tensors}
    edits = draw.choices(list(odds), list(odds.values()), k=draw.choice((1, 1, 2)))
    with np.errstate(all="ignore"):
        for edit in edits:
            if edit in OPERAND_EDITS and operands:
                edit(operands, draw.choice(list(operands)), draw)
            elif edit in NODE_EDITS:
                edit(model, draw.choice(list(_within(model, onnx.NodeProto))), draw)
            elif edit is change_size_everywhere:
                edit(model, operands, draw)
    if keeps_ports:
        for tensor in model.graph.initializer:
            tensor.CopyFrom(numpy_helper.from_array(operands[tensor.name], tensor.name))
    feeds = original.feeds | ({} if keeps_ports else _declare(model, operands, draw))
    weights = move_weights_out(model) if draw.random() < (0.4 if keeps_ports else 0.1) else b""
    for _ in range(edits.count(change_field)):
        change_field(model, draw)
    data = model.SerializeToString()
    for _ in range(edits.count(change_bytes)):
        if weights and draw.random() < 0.3:
            weights = change_bytes(weights, draw)
        else:
            data = change_bytes(data, draw)
    return Mutant(data, weights, feeds)


def _declare(model, operands, draw):
    """Makes each operand a constant, or an input of fixed or free sizes. Returns the feeds."""
    graph, feeds = model.graph, {}
    weights = {tensor.name for tensor in graph.initializer}
    containers = [info for info in graph.input if info.name not in operands]
    del graph.input[:], graph.initializer[:]
    graph.input.extend(containers)
    free = draw.random() < 0.5
    for position, (name, array) in enumerate(operands.items()):
        if draw.random() < (0.85 if name in weights else 0.5 if position else 0.1):
            graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            code, feeds[name] = helper.np_dtype_to_tensor_dtype(array.dtype), array
            shape = [None if free and draw.random() < 0.7 else size for size in array.shape]
            graph.input.append(helper.make_tensor_value_info(name, code, shape))
    for info in graph.output:
        if info.type.HasField("tensor_type"):
            info.ClearField("type")
    return feeds


def move_weights_out(model):
    weights = b""
    for tensor in model.graph.initializer:
        if tensor.raw_data:
            onnx.external_data_helper.set_external_data(
                tensor, WEIGHTS_FILE, len(weights), len(tensor.raw_data)
            )
            weights += tensor.raw_data
            tensor.ClearField("raw_data")
    return weights


def _number(old, draw):
    """Near the old one as often as far from it."""
    if isinstance(old, float):
        return draw.choice(ODD_FLOATS)
    near = draw.choice((old - 1, old + 1, -old, 2 * old))
    return near if draw.random() < 0.6 and abs(near) < 2**63 else draw.choice(ODD_NUMBERS)


# Operands


def change_element(operands, name, draw):
    """Of a small operand if there is one, since those are the axes, sizes, pads and indices."""
    name = draw.choice([x for x, array in operands.items() if 0 < array.size <= 8] or [name])
    _change_element(operands, name, draw)


def change_index(operands, name, draw):
    """An element of any size of operand that may hold positions."""
    name = draw.choice([x for x, array in operands.items() if array.dtype in (np.int32, np.int64)] or [name])
    _change_element(operands, name, draw)


def _change_element(operands, name, draw):
    array = operands[name].copy()
    if array.size and array.dtype.kind in "biuf":
        index = draw.randrange(array.size)
        array.flat[index] = np.array(_number(array.flat[index].item(), draw)).astype(array.dtype)
    operands[name] = array


def change_size(operands, name, draw):
    """Of one operand, or wherever that size occurs, which more often leaves the model sound."""
    if shape := operands[name].shape:
        old = draw.choice(shape)
        new = draw.choice((0, 1, max(old - 1, 0), old + 1, 2 * old, 17))
        for each in draw.choice(([name], list(operands))):
            sizes = [new if size == old else size for size in operands[each].shape]
            operands[each] = _refilled(operands[each], sizes)


def change_size_everywhere(model, operands, draw):
    """In the attributes too, such as a packed matrix's N or a scan's length."""
    old = draw.choice([size for array in operands.values() for size in array.shape] or [1])
    new = draw.choice((0, 1, max(old - 1, 0), old + 1, 2 * old, 33))
    for name, array in operands.items():
        operands[name] = _refilled(array, [new if size == old else size for size in array.shape])
    for attribute in _within(model, AttributeProto):
        if attribute.type == AttributeProto.INT and attribute.i == old:
            attribute.i = new


def change_rank(operands, name, draw):
    shape = list(operands[name].shape)
    if shape and draw.random() < 0.6:
        del shape[draw.randrange(len(shape))]
    else:
        shape.insert(draw.randint(0, len(shape)), draw.randint(1, 2))
    operands[name] = _refilled(operands[name], shape if draw.random() < 0.85 else [])


def change_type(operands, name, draw):
    """Of one operand, or of all that have its type."""
    alike = [each for each, array in operands.items() if array.dtype == operands[name].dtype]
    dtype = np.dtype(draw.choice(TYPES))
    for each in draw.choice(([name], alike, alike)):
        array = operands[each]
        numbers = np.ones(array.shape) if array.dtype.hasobject else array.real.astype(np.float64)
        operands[each] = (numbers.astype(str) if dtype.hasobject else numbers).astype(dtype)


def _refilled(array, shape):
    if array.size:
        return np.resize(array, shape)
    return np.full(shape, "" if array.dtype.hasobject else 0, array.dtype)


# Nodes


def set_attribute(model, node, draw):
    """Any that the operator has, to a value of the right type."""
    has_schema = onnx.defs.has(node.op_type, node.domain)
    known = dict(onnx.defs.get_schema(node.op_type, node.domain).attributes) if has_schema else {}
    given = {attribute.name: attribute for attribute in node.attribute}
    if not (names := sorted({*known, *given})):
        return
    name = draw.choice(names)
    attribute = given.get(name) or node.attribute.add(name=name, type=int(known[name].type))
    text = known[name].description if name in known else ""
    words = [
        word.encode() for word in re.findall(r"""["'`](\w+)["'`]|\b([A-Z_]{5,})\b""", text) for word in word
    ]
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = _number(attribute.i, draw)
        case AttributeProto.FLOAT:
            attribute.f = _number(attribute.f, draw)
        case AttributeProto.STRING:
            attribute.s = draw.choice([*filter(None, words), b"?"])
        case AttributeProto.INTS:
            _change_list(attribute.ints, 1, draw)
        case AttributeProto.FLOATS:
            _change_list(attribute.floats, 1.0, draw)
        case AttributeProto.STRINGS:
            attribute.strings.append(draw.choice((b"Relu", b"Tanh", b"Affine", b"?")))


def _change_list(numbers, usual, draw):
    if not numbers or draw.random() < 0.15:
        numbers[:] = [usual] * draw.choice((0, 1, 2, 2, 2, 3, 4, 4))
    if numbers:
        index = draw.randrange(len(numbers))
        numbers[index] = _number(numbers[index], draw)


def change_table(model, node, draw):
    """One entry of a list or a tensor. Another entry's value is in range, and in a tree may make a cycle."""
    tables = [x for x in node.attribute if x.ints or x.floats or x.strings or x.HasField("t")]
    if not tables:
        return
    attribute = draw.choice(tables)
    array = numpy_helper.to_array(attribute.t) if attribute.HasField("t") else None
    entries = attribute.ints or attribute.floats or attribute.strings or array.ravel().tolist()
    if not entries:
        return
    index, choice = draw.randrange(len(entries)), draw.random()
    if choice < 0.1:
        del entries[index if draw.random() < 0.5 else slice(None)]
    elif choice < 0.2:
        entries.append(entries[index])
    elif choice < 0.6 or not isinstance(entries[index], int | float):
        entries[index] = draw.choice(entries)
    else:
        entries[index] = _number(entries[index], draw)
    if array is not None:
        shape = array.shape if len(entries) == array.size else -1
        attribute.t.CopyFrom(numpy_helper.from_array(np.array(entries).astype(array.dtype).reshape(shape)))


def spoil_attribute(model, node, draw):
    """Drops one, or gives it another type."""
    if node.attribute:
        name = node.attribute.pop(draw.randrange(len(node.attribute))).name
        if draw.random() < 0.4:
            node.attribute.append(helper.make_attribute(name, draw.choice((1, 1.5, "a", [1], [0.5]))))


def rewire(model, node, draw):
    """Swaps, drops, blanks, adds or replaces an input, or drops or adds an output."""
    known = [name for other in _within(model, onnx.NodeProto) for name in other.input] or [""]
    inputs, at = node.input, draw.randrange(len(node.input) or 1)
    match draw.randrange(7) if inputs else 0:
        case 0:
            inputs.append(draw.choice(known))
        case 1:
            inputs[at] = draw.choice(known)
        case 2:
            inputs[at - 1], inputs[at] = inputs[at], inputs[at - 1]
        case 3:
            del inputs[at]
        case 4:
            inputs[at] = ""
        case 5:
            node.output.append("extra")
            model.graph.output.add(name="extra")
        case _:
            del node.output[-1:]


def change_operator(model, node, draw):
    schemas = onnx.defs.get_all_schemas()
    fitting = sorted(
        x.name for x in schemas if not x.domain and x.min_input <= len(node.input) <= x.max_input
    )
    node.op_type, node.domain = draw.choice(fitting), ""
    del node.attribute[:]


def change_opset(model, node, draw):
    model.opset_import[0].version = draw.randint(6, onnx.defs.onnx_opset_version())


# The file


def change_field(model, draw):
    fields = [(message, field) for message in _within(model) for field, _ in message.ListFields()]
    if not fields:
        return
    # A changed name is nearly always refused at once, so it is rarer.
    weights = [0.2 if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) else 1 for _, field in fields]
    message, field = draw.choices(fields, weights)[0]
    value = getattr(message, field.name)
    if field.is_repeated:
        index, choice = draw.randrange(len(value)), draw.random()
        if choice < 0.2:
            value.append(value[index])
        elif choice < 0.4 or field.message_type:
            del value[index]
        else:
            value[index] = _odd(field, value[index], draw)
    elif field.message_type:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, _odd(field, value, draw))


def _odd(field, value, draw):
    if isinstance(value, str):
        return draw.choice((*ODD_NAMES, *map(str, ODD_NUMBERS)) if value.isdigit() else ODD_NAMES)
    if isinstance(value, bytes):  # eight bytes are one element of a shape or of a list of axes
        start = 8 * draw.randrange(len(value) // 8 or 1)
        return value[:start] + np.int64(draw.choice(ODD_NUMBERS)).tobytes() + value[start + 8 :]
    if field.enum_type:
        return draw.choice(field.enum_type.values).number
    return (
        _number(value, draw)
        if field.type == field.TYPE_INT64 or isinstance(value, float)
        else draw.randrange(30)
    )


def change_bytes(data, draw):
    """Flips a bit, or drops or repeats a few bytes."""
    at, count = draw.randrange(len(data)), draw.randint(1, 8)
    flipped = data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :]
    return draw.choices([flipped, data[:at] + data[at + count :], data[: at + count] + data[at:]], [8, 1, 1])[
        0
    ]


def _within(message, kind=object):
    if isinstance(message, kind):
        yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _within(child, kind)


OPERAND_EDITS = {change_element: 6, change_size: 5, change_rank: 2, change_type: 3, change_index: 2}
NODE_EDITS = {
    set_attribute: 7,
    change_table: 1,
    spoil_attribute: 1,
    rewire: 2,
    change_operator: 1,
    change_opset: 1,
}
EDITS = OPERAND_EDITS | NODE_EDITS | {change_size_everywhere: 2, change_field: 3, change_bytes: 3}
