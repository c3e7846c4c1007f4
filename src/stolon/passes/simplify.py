"""Local clean-ups. None changes a result by more than one rounding, or what NaN and infinity do."""

from collections.abc import Sequence

import numpy as np

from stolon.core.dims import Shape
from stolon.core.dtypes import F32, I64, is_float
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.ir.primitive import Kind
from stolon.ir.primitives.elementwise import ROUNDINGS
from stolon.passes.rewrite import Rewriter, scalar
from stolon.storage.pieces import is_finite


def merge_reshapes(new: Rewriter, node: Node, x: Value) -> Value | None:
    return reshaped(x, node.output.shape)


def rename_axes_singly(new: Rewriter, node: Node, x: Value) -> Value | None:
    """Sizes that only guards make equal. Lowering sees that a reshape moves nothing if just one differs."""
    while x.op == "reshape":
        (x,) = x.node.inputs
    shape = node.output.shape
    if x.rank != len(shape) or not all(map(new.builder.assume.surely_equal, x.shape, shape)):
        return None
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:
            x = new.builder.emit("reshape", x, shape=(*shape[: axis + 1], *x.shape[axis + 1 :]))
    return x


def reshaped(x: Value, shape: Shape) -> Value:
    """With no reshape of a reshape. The shape must be known to fit."""
    while x.op == "reshape":
        (x,) = x.node.inputs
    if x.shape == shape:
        return x
    if is_matrix_transpose(x) and x.shape[-2:] == shape[-2:]:  # only batch axes change, so that can go first
        return ops.move_axis(reshaped(x.node.inputs[0], (*shape[:-2], shape[-1], shape[-2])), -1, -2)
    return x.builder.emit("reshape", x, shape=shape)


def is_matrix_transpose(x: Value) -> bool:
    return x.op == "transpose" and x.node.attrs["order"] == (*range(x.rank - 2), x.rank - 1, x.rank - 2)


def merge_transposes(new: Rewriter, node: Node, x: Value) -> Value | None:
    return permuted(x, node.attrs["order"])


def permuted(x: Value, order: Sequence[int]) -> Value:
    """With no transpose of a transpose."""
    if x.op == "transpose":
        x, order = x.node.inputs[0], [x.node.attrs["order"][axis] for axis in order]
    return ops.transpose(x, order)


def gather_shuffled_channels(new: Rewriter, node: Node, swapped: Value) -> Value | None:
    """As a transpose, a shuffle's innermost loop would run over its few groups."""
    if swapped.op != "transpose":
        return None
    (x,), shape = swapped.node.inputs, node.output.shape
    if x.rank < 4 or swapped.node.attrs["order"] != (0, 2, 1, *range(3, x.rank)):
        return None
    batch, groups, members, *pixels = x.shape
    if x.op != "reshape" or not shape == x.node.inputs[0].shape == (batch, groups * members, *pixels):
        return None
    if groups not in range(4, 8) or members not in range(4096):  # kernels do well on fewer, or more
        return None
    order = ops.transpose(ops.reshape(ops.iota(new.builder, shape[1]), (groups, members)), (1, 0))
    return ops.gather(x.node.inputs[0], ops.reshape(order, shape[1:2]), axis=1)


def drop_factors_of_one(new: Rewriter, node: Node, a: Value, b: Value) -> Value | None:
    return a if scalar(b) == 1 else b if node.op == "mul" and scalar(a) == 1 else None


def expand_roots_and_inverses(new: Rewriter, node: Node, x: Value, exponent: Value) -> Value | None:
    match scalar(exponent):
        case -1 if is_float(x.dtype):
            return 1 / x
        case 0.5 | -0.5 as power:
            root = abs(ops.where(ops.equal(x, float("-inf")), x, ops.sqrt(x)))  # as pow has -0 and -inf
            return root if power > 0 else 1 / root
    return None


def multiply_by_inverse_root(new: Rewriter, node: Node, x: Value, root: Value) -> Value | None:
    """A norm then divides once for each row. A root is never so small that its inverse overflows."""
    if root.op != "sqrt" or root.shape == node.output.shape or x.dtype.itemsize <= 2:
        return None
    return None if _last_digit_matters(new, node.output) else x * (1 / root)


def _last_digit_matters(new: Rewriter, value: Value) -> bool:
    """Whether it is rounded or compared within two elementwise steps. 41 * (1 / 41) is less than 1."""
    pending = [(value, 2)]
    while pending:
        value, steps = pending.pop()
        for reader in new.readers[value]:
            if reader.primitive.kind is Kind.VIEW:
                pending.append((reader.output, steps))
            elif reader.primitive.kind is Kind.ELEMENTWISE:
                if reader.op in (*ROUNDINGS, "rem") or not is_float(reader.output.dtype):
                    return True
                if steps > 1:
                    pending.append((reader.output, steps - 1))
    return False


def multiply_inside_erf(new: Rewriter, node: Node, quotient: Value) -> Value | None:
    """GELU's x / sqrt(2). Elsewhere a division stays one, since a floor or a comparison may follow."""
    if quotient.op != "div":
        return None
    x, divisor = quotient.node.inputs[0], scalar(quotient.node.inputs[1])
    return ops.apply("erf", x * (1 / divisor)) if divisor and 1e-3 < divisor < 1e3 else None


def multiply_hard_gates(new: Rewriter, node: Node, x: Value, divisor: Value) -> Value | None:
    """The division in `clip(x + 3, 0, 6) / 6`, or in x times that: hard sigmoid and hard swish."""
    number = scalar(divisor)
    factors = x.node.inputs if x.op == "mul" else [x]
    is_gate = any(gate.op == "min" and scalar(gate.node.inputs[1]) == number for gate in factors)
    if not is_gate or number != 6 or x.dtype != F32 or _last_digit_matters(new, node.output):
        return None
    return x * (1 / 6)


def gather_one_hot_rows(new: Rewriter, node: Node, left: Value, table: Value) -> Value | None:
    """A one-hot vector times a matrix is one of its rows, or zeros. JAX and Keras export embeddings so."""
    if left.op != "cast" or (test := left.node.inputs[0]).op != "eq" or table.array is None:
        return None
    index, classes = sorted(test.node.inputs, key=lambda x: x.array is not None)
    depth, columns = table.array.shape[-2:]
    counts_up = classes.array is not None and np.array_equal(classes.array.ravel(), np.arange(depth))
    if not (counts_up and depth > 1 and index.dtype.kind == "i" and index.shape == (*left.shape[:-1], 1)):
        return None
    if table.dtype != F32 or table.array.size != depth * columns or not is_finite(table.array):
        return None
    is_class = (index >= 0) & (index <= depth - 1)
    position = ops.squeeze(ops.cast(ops.where(is_class, index, 0), I64), -1)
    return ops.where(is_class, ops.gather(ops.reshape(table, (depth, columns)), position, axis=0), 0)


def fold_padding_into_conv(new: Rewriter, node: Node, x: Value, weights: Value) -> Value | None:
    if x.op != "pad" or scalar(x.node.inputs[1]) != 0 or x.node.attrs["pads"][:2] != ((0, 0), (0, 0)):
        return None
    window = node.attrs["window"]
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(window.pads, x.node.attrs["pads"][2:], strict=True))
    return ops.conv(x.node.inputs[0], weights, window._replace(pads=pads), node.attrs["groups"])


def decompose_softmax(new: Rewriter, node: Node, x: Value) -> Value | None:
    axes = [node.attrs["axis"]]
    weights = ops.exp(x - ops.reduce(x, "max", axes))
    return weights * (1 / ops.reduce(weights, "add", axes))
