"""Tells weights from buffers, such as masks and rotary frequencies, by their use and their values alone."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx

from stolon.core.dtypes import F64, Array, is_float
from stolon.frontend.model_file import dtype_of
from stolon.storage.pieces import every_piece, pieces, release
from stolon.train.model.inventory import Inventory, Read, StoredTensor, operands_of
from stolon.train.model.version_1 import FIRST_SETTING, SIMPLE_LAYERS

RECURRENT = {"GRU", "LSTM", "RNN"}
LAYERS = {*SIMPLE_LAYERS, *RECURRENT, "GroupNormalization", "LayerNormalization", "RMSNormalization"}
_VIEWS = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_SCALINGS = {"Div", "Einsum", "MatMul", "Mul"}
_STEPWISE = {
    *("ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "IsInf", "IsNaN"),
    *("Less", "LessOrEqual", "NonZero", "Round", "Shape", "Sign", "Size"),
}
_MASKING = 1e4  # masks hide a score by adding minus this, or far more
_TOLERANCE = 4e-3  # a table may have been rounded to half floats


class Usage:
    """How a model's values lead to the outputs that are trained."""

    def __init__(self, inventory: Inventory, outputs: Sequence[str]) -> None:
        self._inventory, self._behind, self._moving = inventory, inventory.behind(outputs), set(outputs)
        for node in reversed(inventory.nodes):
            if not self._moving.isdisjoint(node.output) and not _is_stepwise(node):
                self._moving.update(filter(None, operands_of(node)))
        self._raw = {info.name for info in inventory.graph.input} - inventory.tensors.keys()
        for node in inventory.nodes:
            if node.op_type in (*_VIEWS, "Div", "Mul", "Sub") and self._raw.intersection(node.input[:1]):
                self._raw.update(node.output)
        varied = (x for x in inventory.tensors.values() if not x.is_filled)
        in_layers = [x for x in varied if self._is_in_a_layer(x.reads)]
        self._has_initializers = any(x.constant is None for x in in_layers)
        self._keeps_weights_in_nodes = not in_layers or any(map(self._is_held_weight, in_layers))

    def on_the_way(self, reads: Sequence[Read]) -> list[Read]:
        return [read for read in reads if not self._behind.isdisjoint(read.node.output)]

    def moves_the_output(self, reads: Sequence[Read]) -> bool:
        return any(not self._moving.isdisjoint(node.output) and not _is_stepwise(node) for node, _ in reads)

    def may_be_weight(self, tensor: StoredTensor, reads: Sequence[Read]) -> bool:
        if any(map(_is_setting, reads)):
            return False
        producers = self._inventory.producers

        def is_bias(node: onnx.NodeProto) -> bool:
            return node.op_type == "Add" and any(
                producers[x].op_type in SIMPLE_LAYERS for x in node.input if x in producers
            )

        is_in_layers = all(x.op_type in SIMPLE_LAYERS or is_bias(x) for x, _ in reads)
        return tensor.values.size > 1 or (tensor.values.ndim > 0 and is_in_layers)

    def looks_like_weight(self, tensor: StoredTensor, reads: Sequence[Read]) -> bool:
        ends = list(self._ends(reads, _VIEWS))
        if not self.may_be_weight(tensor, reads) or any(map(_is_setting, ends)):
            return False
        may_be_in_a_node = self._keeps_weights_in_nodes and self._is_held_weight(tensor)
        if tensor.constant is not None and not may_be_in_a_node:
            return False
        values, is_in_a_layer = tensor.values.squeeze(), self._is_in_a_layer(reads)
        if values.ndim == 1 and ends and all(map(self._normalises_an_input, ends)):
            return False
        if tensor.is_filled:
            is_first_state = any(node.op_type in RECURRENT and position > 4 for node, position in ends)
            return not is_first_state and abs(float(values.flat[0])) < _MASKING
        turns = {node.op_type for node, _ in self._ends(reads, _VIEWS | _SCALINGS)} <= {"Cos", "Sin"}
        if values.ndim == 1:
            is_buffer = _holds_rates(values, turns and bool(ends), is_in_a_layer)
        else:
            is_buffer = _is_table(values, is_in_a_layer) or (turns and _is_ordered(_rows(values)[-1]))
        is_buffer = is_buffer or (not is_in_a_layer and _is_mask(values))
        release(values)
        return not is_buffer

    def _is_held_weight(self, tensor: StoredTensor) -> bool:
        """PyTorch's older exporter makes initializers of all its state, and Constant nodes of all else."""
        node = tensor.constant
        return node is not None and not (self._has_initializers and re.search(r"Constant(_\d+)?$", node.name))

    def _is_in_a_layer(self, reads: Sequence[Read]) -> bool:
        return any(read.node.op_type in LAYERS for read in self._ends(reads, _VIEWS))

    def _normalises_an_input(self, read: Read) -> bool:
        return read.node.op_type in ("Div", "Sub") and read.position == 1 and read.node.input[0] in self._raw

    def _ends(self, reads: Sequence[Read], through: Collection[str]) -> Iterator[Read]:
        """The reads that these lead to, past the operators in `through`."""
        pending, seen = list(reads), set()
        while pending:
            read = pending.pop()
            names = [name for name in read.node.output if name]
            onwards = self.on_the_way([x for name in names for x in self._inventory.readers[name]])
            if read.node.op_type not in through or not onwards:
                yield read
            elif names[0] not in seen:
                seen.add(names[0])
                pending += onwards


def _is_setting(read: Read) -> bool:
    return read.position >= FIRST_SETTING.get(read.node.op_type, len(read.node.input))


def _is_stepwise(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return any(given.name == "to" and not is_float(dtype_of(given.i)) for given in node.attribute)
    return node.op_type in _STEPWISE


def _holds_rates(vector: Array, is_for_angles: bool, is_in_a_layer: bool) -> bool:
    """Rotary frequencies, or a geometric series such as ALiBi's slopes."""
    if is_for_angles:
        return _is_ordered(vector)
    x = vector.astype(F64)
    if is_in_a_layer or len(x) < 4 or not ((x > 0) & (x <= 1)).all():
        return False
    return bool(x[1] < 0.99 * x[0]) and np.allclose(x[1:] / x[:-1], x[1] / x[0], rtol=_TOLERANCE)


def _is_ordered(vector: Array) -> bool:
    """Whether it only rises or only falls, repeats aside, and is nowhere negative."""
    x = np.array(list(dict.fromkeys(vector.astype(F64).tolist())))
    return bool(x.min() >= 0 and ((x[1:] < x[:-1]).all() or (x[1:] > x[:-1]).all()))


def _is_mask(values: Array) -> bool:
    """It holds infinite or huge numbers, or only zeros and one other number."""
    sample = np.concatenate([values.flat[:256], values.flat[-256:]]).astype(F64)
    if (abs(sample) >= _MASKING).any():
        return True
    if values.size < 3 or len(np.unique(sample)) > 2:
        return False
    found = {0.0}
    for _, piece in pieces(values):
        found.update(np.unique(piece).tolist())
        if len(found) > 2:
            return False
    return True


def _is_table(values: Array, is_in_a_layer: bool) -> bool:
    """Of sines, of numbers that depend only on the distance between two positions, or of band filters."""
    rows = _rows(values)
    if _holds_sines(rows) or _holds_sines(rows.T):
        return True
    corner = values[(0,) * (values.ndim - 2)][:16, :16].astype(F64)
    if is_in_a_layer and (values.ndim > 2 or not corner[np.eye(len(corner), corner.shape[1]) == 0].any()):
        return False  # a layer may start as the identity
    if min(corner.shape) > 2 and len(np.unique(corner)) > 1 and (corner[1:, 1:] == corner[:-1, :-1]).all():
        return True
    is_sparse = corner.size == 256 and 0 < int(np.count_nonzero(corner)) < 128
    return is_in_a_layer and is_sparse and every_piece(values, lambda piece: (piece >= 0).all())


def _holds_sines(rows: Array) -> bool:
    """Down each column, at several frequencies. A sampled sine obeys x[t-1] + x[t+1] = 2 cos(w) x[t]."""
    x = rows[1:9, :: rows.shape[1] // 64 + 1].astype(F64)  # the first row may be a class token's
    if len(x) < 5 or not np.isfinite(x).all():
        return False
    x = x[:, abs(x[1:-1]).max(axis=0) > _TOLERANCE * abs(x).max()]
    middle, sides = x[1:-1], x[:-2] + x[2:]
    cosines = (middle * sides).sum(axis=0) / (2 * middle * middle).sum(axis=0)
    fits = x.size and abs(sides - 2 * cosines * middle).max() <= _TOLERANCE * abs(x).max()
    return bool(fits and np.ptp(cosines) > 0.05)


def _rows(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])
