"""Damaged copies of small models."""

import random

import numpy as np
import onnx
from support import parse

import stolon

ODD_NUMBERS = (0, 1, 2, 3, 7, -1, -2, -9, 64, 2**45, 2**63 - 1, -(2**63))
ODD_FLOATS = (0.0, -1.0, 1e30, float("inf"), float("nan"))
ODD_NAMES = ("", "x", "y", "w", "Add", "Concat", "Gather", "Conv", "Reshape", "If", "axis", "?")


def originals():
    ones = np.ones
    return [
        parse(
            """g (float[N, 2, 5, 5] x) => (float[N, 3] y) {
                c = Conv <pads = [1, 1, 1, 1], strides = [1, 1], dilations = [1, 1], group = 1> (x, w, b)
                p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
                r = Resize <mode = "linear"> (p, "", scales)
                m = ReduceMean <keepdims = 0> (r, axes)
                y = Softmax <axis = 1> (m)
            }""",
            w=ones((3, 2, 3, 3), "f"),
            b=ones(3, "f"),
            scales=np.float32([1, 1, 2, 2]),
            axes=[2, 3],
        ),
        parse(
            """g (int64[2, N] x) => (float[2, N, 4] y) {
                e = Gather <axis = 0> (w, x)
                n = LayerNormalization <axis = -1, epsilon = 1e-5> (e, scale)
                t = Transpose <perm = [0, 2, 1]> (n)
                s = MatMul(n, t)
                y = MatMul(s, e)
            }""",
            w=ones((5, 4), "f"),
            scale=ones(4, "f"),
        ),
        parse(
            """g (float[2, 6] x) => (int32[A, B] y, int64[C, D] i) {
                r = Reshape(x, shape)
                s = Slice(r, starts, ends)
                t = Tile(s, ends)
                p = Pad <mode = "reflect"> (t, pads)
                a, b = Split <axis = 1, num_outputs = 2> (p)
                c = Concat <axis = 0> (a, b)
                v, i = TopK <axis = 0> (c, k)
                y = Cast <to = 6> (v)
            }""",
            shape=[3, -1],
            starts=[0, 1],
            ends=[2, 3],
            pads=[1, 1, 1, 1],
            k=[2],
        ),
        parse(
            """g (float[3] x, bool c) => (float[3] y) {
                w = Constant <value = float[3] {1, 2, 3}> ()
                y = If (c) <
                    then_branch = a () => (float[3] t) { t = Add(x, w) },
                    else_branch = b () => (float[3] e) { e = LeakyRelu <alpha = 0.5> (x) }
                >
            }"""
        ),
    ]


def mutant(model, seed):
    """The bytes of `model` with a few of them flipped, or with a field or two changed."""
    draw = random.Random(seed)
    if draw.random() < 0.3:
        data = bytearray(model.SerializeToString())
        for _ in range(draw.randint(1, 2)):
            data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        return bytes(data)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(draw.randint(1, 2)):
        fields = list(_fields(copy))  # a changed name is nearly always refused at once, so it is rarer
        weights = [0.2 if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) else 1 for _, field in fields]
        _change(*draw.choices(fields, weights)[0], draw)
    return copy.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _fields(child)


def _change(message, field, draw):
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
        return draw.choice(ODD_NAMES)
    if isinstance(value, float):
        return draw.choice(ODD_FLOATS)
    if isinstance(value, bytes):  # eight bytes are one element of a shape or of a list of axes
        start = 8 * draw.randrange(len(value) // 8 or 1)
        return value[:start] + np.int64(draw.choice(ODD_NUMBERS)).tobytes() + value[start + 8 :]
    if field.enum_type:
        return draw.choice(field.enum_type.values).number
    return draw.choice(ODD_NUMBERS) if field.type == field.TYPE_INT64 else draw.randrange(30)


def outcome(data):
    """Loads and runs. Anything but a result or a `StolonError` escapes."""
    try:
        with stolon.load(data, threads=1) as model:
            model.run({port.name: _feed(port) for port in model.inputs}, timeout=2)
    except stolon.StolonError:
        return "refused"
    return "ran"


def _feed(port):
    shape = [size if isinstance(size, int) and size < 1000 else 2 for size in port.shape or ()]
    return np.full(shape, "a" if port.dtype.hasobject else 1, port.dtype)
