"""The steps of random graphs. Each builds on a tensor `x`, or returns None if that does not suit it."""

import math
import operator

import numpy as np

from tests.helpers.random_graphs import DTYPES, LARGEST, derive, in_runs, joint, type_code, volume

CHANNELS = (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 32, 40, 70)


def changed(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def scalar(g, x, value):
    return g.constant(np.array(value, x.dtype))


def as_float(g, x):
    if x.is_float:
        return x
    return g.node("Tanh", g.node("Cast", x, dtype="float32", to=type_code("float32")), rounds=True)


def never_empty(*sizes):
    return all(min(in_runs(size)) > 0 for size in sizes)


def is_small(*shape):
    return max(in_runs(volume(shape))) <= LARGEST


# Elementwise


def unary(g, x):
    if not x.is_float:
        return g.node(
            {"bool": "Not", "uint8": "BitwiseNot"}.get(x.dtype) or g.pick(("Neg", "Abs", "Sign")), x
        )
    if not x.error and g.chance(0.2):
        return g.node(g.pick(("Floor", "Ceil", "Round", "Sign")), x)
    op = g.pick(("Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Erf", "Sin", "Gelu", "Softplus", "HardSwish"))
    return g.node(op, x, rounds=op not in ("Neg", "Abs", "Relu"))


def binary(g, x):
    y = g.partner(x)
    if x.dtype == "bool":
        return g.node(g.pick(("And", "Or", "Xor")), x, y, shape=joint(x.shape, y.shape))
    op = g.pick(("Add", "Add", "Sub", "Mul", "Max", "Min", "Div"))
    if op == "Div":
        y = g.node("Max", y, scalar(g, y, 2))
    elif g.chance():
        x, y = y, x
    return g.node(op, x, y, shape=joint(x.shape, y.shape), rounds=x.dtype == "float16")


def compare(g, x):
    y = g.partner(x)
    if x.error or y.error:
        return None
    op = "Equal" if x.dtype == "bool" else g.pick(("Equal", "Less", "GreaterOrEqual"))
    return g.node(op, x, y, dtype="bool", shape=joint(x.shape, y.shape))


def where(g, x):
    condition = g.partner(x, "bool")
    shape = joint(x.shape, condition.shape)
    other = g.like(x.dtype, shape) if g.chance() else g.fresh(x.dtype, ())
    return g.node("Where", condition, x, other, dtype=x.dtype, shape=shape)


def cast(g, x):
    dtype = g.pick(DTYPES)
    if x.is_float and "float" not in dtype:
        if x.error:
            return None
        x = g.node("Clip", x, scalar(g, x, 0), scalar(g, x, 100))  # ONNX leaves overflow undefined
    result = g.node("Cast", x, dtype=dtype, to=type_code(dtype), rounds=True)
    return g.node("Tanh", result, rounds=True) if result.is_float and not x.is_float else result


def add_positions(g, x):
    if not x.rank or x.dtype not in ("float32", "int64", "int32"):
        return None
    limit = g.node("Squeeze", g.shape_tensor(x.shape[-1:]), shape=())
    positions = g.node("Range", scalar(g, limit, 0), limit, scalar(g, limit, 1), shape=x.shape[-1:])
    return g.node("Add", x, g.node("Cast", positions, dtype=x.dtype, to=type_code(x.dtype)))


# Views, joining and indexing


def transpose(g, x):
    order = g.random.sample(range(x.rank), x.rank)
    return g.node("Transpose", x, shape=[x.shape[i] for i in order], perm=order) if x.rank > 1 else None


def reshape(g, x):
    axis = g.between(0, x.rank)
    end = g.between(axis, x.rank)
    merged = volume(x.shape[axis:end])
    factor = g.pick([n for n in range(1, 18) if all(size % n == 0 for size in in_runs(merged))])
    parts = [factor, derive(lambda size: size // factor, merged)][:: g.pick((1, -1))]
    shape = (*x.shape[:axis], *(parts if g.chance() else [merged]), *x.shape[end:])
    if g.chance(0.2):
        shape = tuple(g.random.sample(shape, len(shape)))
    wanted = shape
    if never_empty(*shape) and g.chance():
        wanted = changed(shape, g.between(0, len(shape) - 1), -1)
    return g.node("Reshape", x, g.shape_tensor(wanted), shape=shape, allowzero=int(-1 not in wanted))


def slice_(g, x):
    if not x.rank:
        return None
    axis, step = g.between(0, x.rank - 1), g.pick((1, 1, 1, 2, 3, -1, -2))
    start, end = g.pick(((0, 999), (1, 999), (0, -1), (0, 1), (-2, 999), (1, 4)))
    start, end = (start, end) if step > 0 else g.pick(((-1, -999), (-1, 0)))
    size = derive(lambda size: len(range(size)[start:end:step]), x.shape[axis])
    if size == 0 and g.chance(0.8):
        return None
    return g.node("Slice", x, [start], [end], [axis], [step], shape=changed(x.shape, axis, size))


def expand(g, x):
    shape = [g.size() if size == 1 else size for size in (1,) * g.between(0, 1) + x.shape]
    return g.node("Expand", x, g.shape_tensor(shape), shape=shape) if shape else None


def tile(g, x):
    repeats = [g.pick((1, 1, 2, 3)) for _ in x.shape]
    shape = [volume(pair) for pair in zip(x.shape, repeats, strict=True)]
    return g.node("Tile", x, repeats, shape=shape) if x.rank else None


def concat(g, x):
    if not x.rank:
        return None
    axis = g.between(0, x.rank - 1)
    sizes = [g.pick((x.shape[axis], g.size())) for _ in range(g.between(1, 2))]
    parts = [g.like(x.dtype, changed(x.shape, axis, size)) for size in sizes]
    parts.insert(g.between(0, len(parts)), x)
    length = derive(lambda *sizes: sum(sizes), x.shape[axis], *sizes)
    return g.node("Concat", *parts, shape=changed(x.shape, axis, length), axis=axis)


def pad(g, x):
    mode = g.pick(("constant", "constant", "edge", "reflect", "wrap"))
    if not x.rank or (mode != "constant" and not never_empty(*x.shape)):
        return None
    most = [2 if mode in ("constant", "edge") else min(2, min(in_runs(size)) - 1) for size in x.shape]
    low, high = ([g.between(0, limit) * g.chance() for limit in most] for _ in range(2))
    shape = [derive(lambda *parts: sum(parts), *parts) for parts in zip(low, x.shape, high, strict=True)]
    return g.node("Pad", x, low + high, g.like(x.dtype, ()), shape=shape, mode=mode)


def gather(g, x):
    axis = g.between(0, max(x.rank - 1, 0))
    if not x.rank or not never_empty(x.shape[axis]):
        return None
    if g.chance():
        picked = [g.size() for _ in range(g.between(0, 2))]
        indices = g.indices(picked, x.shape[axis])
        return g.node("Gather", x, indices, shape=changed(x.shape, axis, *picked), axis=axis)
    shape = changed(x.shape, axis, g.size())
    return g.node("GatherElements", x, g.indices(shape, x.shape[axis]), shape=shape, axis=axis)


def look_up(g, x):
    """`x` as the indices."""
    if x.dtype not in ("int64", "int32"):
        return None
    table = g.fresh(g.pick(DTYPES), [7, *[g.size()] * g.between(0, 1)])
    return g.node("Gather", table, g.node("Mod", x, scalar(g, x, 7)), shape=x.shape + table.shape[1:])


def scatter(g, x):
    axis = g.between(0, max(x.rank - 1, 0))
    if not x.rank or not never_empty(x.shape[axis]):
        return None
    reduction = "none" if x.dtype in ("bool", "float16") else g.pick(("none", "add", "max", "min"))
    count = derive(min, x.shape[axis], g.size()) if reduction == "none" else g.size()
    distinct = reduction == "none"
    if g.chance():
        shape = changed(x.shape, axis, count)
        indices = g.indices(shape, x.shape[axis], axis if distinct else None)
        updates = g.like(x.dtype, shape)
        return g.node("ScatterElements", x, indices, updates, axis=axis, reduction=reduction, rounds=True)
    if axis:
        return None
    indices = g.indices([count, 1], x.shape[0], 0 if distinct else None)
    updates = g.like(x.dtype, changed(x.shape, 0, count))
    return g.node("ScatterND", x, indices, updates, reduction=reduction, rounds=True)


# Reductions


def reduce(g, x):
    if not x.rank or x.dtype == "int16":
        return None
    axes, keep = g.axes(x), g.chance(0.7)
    sums = ("ReduceSum", "ReduceMean", "ReduceL2", "ReduceLogSumExp") if x.is_float else ("ReduceSum",)
    op = g.pick(("ReduceMax", "ReduceMin", *sums * (x.is_float or x.dtype == "int64")))
    if op not in ("ReduceSum", "ReduceL2") and not never_empty(*(x.shape[axis] for axis in axes)):
        return None
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
    result = g.node(op, x, axes, shape=shape, keepdims=int(keep), rounds=op in sums)
    if op == "ReduceSum" and x.is_float:  # keeps the error of a long sum in scale
        terms = max(1, *in_runs(volume([x.shape[axis] for axis in axes])))
        result = g.node("Mul", result, scalar(g, x, terms**-0.5))
    if keep and x.dtype != "bool" and g.chance(0.4):
        return g.node("Sub", x, result, rounds=True)
    return result


def arg_extreme(g, x):
    axis = g.between(0, max(x.rank - 1, 0))
    if not x.rank or x.error or x.dtype == "bool" or not never_empty(x.shape[axis]):
        return None
    shape, op = changed(x.shape, axis, 1), g.pick(("ArgMax", "ArgMin"))
    return g.node(op, x, dtype="int64", shape=shape, axis=axis, select_last_index=g.between(0, 1))


def cumulate(g, x):
    if not x.rank or not (x.is_float or x.dtype in ("int64", "int32")):
        return None
    axis = g.constant(np.array(g.between(0, x.rank - 1)))
    return g.node("CumSum", x, axis, exclusive=g.between(0, 1), reverse=g.between(0, 1), rounds=True)


def normalise(g, x):
    if not x.rank:
        return None
    x, axis = as_float(g, x), g.between(0, x.rank - 1)
    op = g.pick(("Softmax", "LogSoftmax", "LayerNormalization", "InstanceNormalization"))
    if op.endswith("max"):
        return g.node(op, x, axis=axis, rounds=True)
    if op == "LayerNormalization":
        factors = [g.fresh(x.dtype, x.shape[axis:]) for _ in range(2)]
        stash = {"stash_type": type_code("float64")} if x.dtype == "float64" else {}
        return g.node(op, x, *factors, axis=axis, epsilon=0.25, rounds=True, **stash)
    if x.rank < 3:
        return None
    return g.node(op, x, *(g.fresh(x.dtype, x.shape[1:2]) for _ in range(2)), epsilon=0.25, rounds=True)


# Products and windows


def weight_scale(*depth):
    return max(1, *in_runs(volume(depth))) ** -0.5


def matmul(g, x):
    if x.rank < 2 or x.dtype in ("bool", "int16"):
        return None
    on_left, other = g.chance(0.7), g.size() if g.chance() else g.pick(CHANNELS)
    depth = x.shape[-1 if on_left else -2]
    batch = [g.pick((1, size if size != 1 else g.size())) for size in x.shape[g.between(0, x.rank) : -2]]
    shape = (*batch, depth, other) if on_left else (*batch, other, depth)
    if not is_small(*shape):
        return None
    y = g.like(x.dtype, shape) if g.chance(0.3) else g.fresh(x.dtype, shape, weight_scale(depth))
    a, b = (x, y) if on_left else (y, x)
    op, dtype = ("MatMulInteger", "int32") if "int8" in x.dtype else ("MatMul", x.dtype)
    shape = (*joint(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return g.node(op, a, b, dtype=dtype, shape=shape, rounds=True)


def as_image(g, x):
    """`x` if it can be one, or sometimes a new input."""
    if x.rank >= 3 and never_empty(*x.shape[1:]):
        return x
    spatial = [derive(lambda size: size + 1, g.size()) for _ in range(g.pick((1, 2, 2)))]
    shape = [g.pick((1, 2, *g.symbols)), g.pick(CHANNELS), *spatial]
    return g.input(g.pick(DTYPES), shape) if is_small(*shape) and g.chance(0.4) else None


def window(g, x, padded_to_fit):
    """Attributes, and the sizes of the result. None if the window does not fit."""
    axes, positions = [], []
    for extent in x.shape[2:]:
        size, stride, gap = g.pick((1, 1, 2, 3, 3, 5)), g.pick((1, 1, 2, 3)), g.pick((1, 1, 1, 2))
        gap = gap if padded_to_fit else 1
        span, low, high = (size - 1) * gap + 1, g.between(0, size - 1), g.between(0, size - 1)
        high = max(high, span - low - min(in_runs(extent)))
        if high >= size and not padded_to_fit:
            return None, None
        axes.append((size, stride, gap, low, high))
        positions.append(derive(lambda n, rest, by: (n + rest) // by + 1, extent, low + high - span, stride))
    sizes, strides, gaps, lows, highs = zip(*axes, strict=True)
    return {"kernel_shape": sizes, "strides": strides, "dilations": gaps, "pads": lows + highs}, positions


def conv(g, x):
    if (x := as_image(g, x)) is None:
        return None
    x = x if x.dtype == "uint8" else as_float(g, x)
    channels, (attributes, positions) = x.shape[1], window(g, x, True)
    divisors = [n for n in (2, 3, 4, channels) if channels % n == 0] if isinstance(channels, int) else []
    groups = g.pick((1, 1, *divisors, *divisors[-1:]))
    filters = groups * (g.pick((1, 1, 2, 9)) if groups > 1 else g.pick(CHANNELS))
    each = (derive(operator.floordiv, channels, groups), *attributes["kernel_shape"])
    if not is_small(filters, *each):
        return None
    weights, shape = (
        g.fresh(x.dtype, (filters, *each), weight_scale(*each)),
        (x.shape[0], filters, *positions),
    )
    if not x.is_float:
        return g.node("ConvInteger", x, weights, dtype="int32", shape=shape, group=groups, **attributes)
    bias = [g.fresh(x.dtype, [filters])] * g.chance()
    return g.node("Conv", x, weights, *bias, shape=shape, group=groups, rounds=True, **attributes)


def transposed_conv(g, x):
    if (x := as_image(g, x)) is None or not isinstance(x.shape[1], int):
        return None
    x, groups = as_float(g, x), g.pick((1, 1, math.gcd(x.shape[1], 2), x.shape[1]))
    sizes, strides = ([g.between(1, 3) for _ in x.shape[2:]] for _ in range(2))
    shape = (x.shape[1], g.pick(CHANNELS[:7] if groups == 1 else (1, 2)), *sizes)
    axes = zip(x.shape[2:], sizes, strides, strict=True)
    positions = [derive(lambda n, size, stride: (n - 1) * stride + size, *axis) for axis in axes]
    if not is_small(*shape):
        return None
    weights = g.fresh(x.dtype, shape, weight_scale(x.shape[1] // groups, *sizes))
    shape = (x.shape[0], shape[1] * groups, *positions)
    return g.node("ConvTranspose", x, weights, shape=shape, group=groups, strides=strides, rounds=True)


def pool(g, x):
    if (x := as_image(g, x)) is None:
        return None
    x = x if "int8" in x.dtype else as_float(g, x)
    attributes, positions = window(g, x, False)
    if attributes is None:
        return None
    shape = (*x.shape[:2], *positions)
    if x.is_float and g.chance():
        attributes["count_include_pad"] = g.between(0, 1)
        return g.node("AveragePool", x, shape=shape, rounds=True, **attributes)
    return g.node("MaxPool", x, shape=shape, **attributes)


def attention(g, x):
    if x.rank < 2 or x.dtype != "float32":
        return None
    *batch, queries, depth = x.shape
    keys, columns = g.pick((g.size(), g.size(), 100)), g.size()
    if batch and batch[-1] == 1:
        batch[-1] = g.pick((1, 4))
    grid = (*batch, queries, keys)
    if not (is_small(*grid) and is_small(*batch, keys, depth) and is_small(*batch, keys, columns)):
        return None
    repeats = g.pick((1, 2, batch[-1])) if batch and batch[-1] in (2, 4, 8, 16) else 1

    def heads(width):
        shape = (*batch, keys, width)
        if repeats == 1:
            return g.like(x.dtype, shape)
        split = (*batch[:-1], batch[-1] // repeats, repeats, keys, width)
        shared = g.fresh(x.dtype, changed(split, len(batch), 1))
        wide = g.node("Expand", shared, g.shape_tensor(split), shape=split)
        return g.node("Reshape", wide, g.shape_tensor(shape), shape=shape, allowzero=1)

    k, v = heads(depth), heads(columns)
    k = g.node("Transpose", k, perm=[*range(len(batch)), x.rank - 1, x.rank - 2])
    scores = g.node("MatMul", g.node("Tanh", x), g.node("Tanh", k), shape=grid, rounds=True)
    scores = g.node(*g.pick((("Mul", scores, scalar(g, x, 0.25)), ("Div", scores, scalar(g, x, 3)))))
    for _ in range(g.between(0, 2)):
        shape = [g.pick((1, size)) for size in grid]
        if g.chance():
            scores = g.node("Add", scores, g.like(x.dtype, shape))
        else:
            scores = g.node(
                "Where", g.like("bool", shape), scores, scalar(g, x, -9), dtype=x.dtype, shape=grid
            )
    return g.node("MatMul", g.node("Softmax", scores), v, shape=(*batch, queries, columns))


STEPS = (
    *(unary, unary, binary, binary, binary, binary, compare, where, cast, add_positions),
    *(transpose, transpose, reshape, reshape, slice_, slice_, expand, tile, concat, pad),
    *(gather, look_up, scatter, reduce, reduce, reduce, arg_extreme, cumulate, normalise),
    *(matmul, matmul, matmul, conv, conv, transposed_conv, pool, attention, attention),
)
