"""Half floats are a type to store in. Whatever is computed from them is carried on as float32.

Half-float models are made and checked on ONNX Runtime, which does the same on a CPU, and many would overflow
otherwise. A value is rounded where it leaves its graph, and where the model converts it to that end.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from stolon.core.dims import Expr
from stolon.core.dtypes import F32, DType, is_half
from stolon.core.memo import cached_property
from stolon.frontend.containers import AnyValue
from stolon.frontend.structure import reads_of
from stolon.ir import ops
from stolon.ir.assumptions import Assumptions
from stolon.ir.graph import SMALL_CONSTANT_BYTES, Builder, Operand, Value
from stolon.ir.primitive import Kind, Type
from stolon.ir.primitives import PRIMITIVES

FLOAT16, BFLOAT16 = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
CONVERSIONS = frozenset({"Cast", "CastLike", "DequantizeLinear"})
OWN_DOMAIN = "stolon"  # of `operators/stages.py`

# ONNX Runtime runs these on 16 bits, so it rounds a conversion that one of them reads. It drops any other.
TAKE_16_BITS = CONVERSIONS | {
    *("Attention", "BitCast", "Celu", "Clip", "Compress", "Concat", "ConcatFromSequence", "Dropout"),
    *("DynamicSlice", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "If", "IsInf", "IsNaN"),
    *("LayerNormalization", "Loop", "Max", "Min", "Mod", "Optional", "OptionalGetElement", "QuantizeLinear"),
    *("RMSNormalization", "Reshape", "ReverseSequence", "RotaryEmbedding", "Round", "Scan", "Scatter"),
    *("ScatterElements", "ScatterND", "SequenceConstruct", "SequenceInsert", "Shrink", "Sign", "Slice"),
    *("SimplifiedLayerNormalization", "Split", "SplitToSequence", "Squeeze", "TensorScatter", "Transpose"),
    "Unsqueeze",
}


@dataclass
class Rounding:
    """Which conversions of a graph round. Converters leave many that only change a type."""

    nodes: Sequence[onnx.NodeProto]
    outputs: Iterable[str]

    def asked_by(
        self, node: onnx.NodeProto, names: Mapping[str, AnyValue], results: Sequence[AnyValue]
    ) -> Value | None:
        """The node's result, if that is to be rounded."""
        if node.op_type not in CONVERSIONS or node.domain not in ("", "com.microsoft"):
            return None
        source, result = names[node.input[0]], results[0]
        if not (isinstance(source, Value) and isinstance(result, Value)):
            return None
        if source.dtype == result.dtype or not is_half(result.dtype):
            return None
        is_weight = source.array is not None
        return result if is_weight or node.output[0] in self.taken_in_16_bits else None

    @cached_property
    def taken_in_16_bits(self) -> set[str]:
        names = set(self.outputs)
        bfloats = {name for node in self.nodes if _casts_to(node, BFLOAT16) for name in node.output}
        for node in reversed(self.nodes):
            if node.op_type == "Identity" or (_casts_to(node, FLOAT16) and bfloats.isdisjoint(node.input)):
                if not names.isdisjoint(node.output):  # it changes nothing, so its readers decide
                    names.update(node.input)
            elif node.op_type in TAKE_16_BITS or node.domain not in ("", OWN_DOMAIN):
                names.update(node.input[:1] if node.op_type == "CastLike" else reads_of(node))
        return names


def _casts_to(node: onnx.NodeProto, code: int) -> bool:
    return node.op_type == "Cast" and any((x.name, x.i) == ("to", code) for x in node.attribute)


class WideningBuilder(Builder):
    """Emits no arithmetic on half floats, though operators see the types that the model declares.

    A half-float result is a cast that its readers look through. Only outputs and host primitives do not, so
    the cast is usually dropped. Inputs and weights stay in 16 bits while they are only moved.
    """

    def __init__(self, assume: Assumptions) -> None:
        super().__init__(assume)
        self._narrowed: dict[tuple[Value, DType], Value] = {}
        self._carried: dict[Value, Value] = {}  # what each of those casts was given

    def emit(self, op: str, *inputs: Value, **attrs: Any) -> Value:
        if op == "cast":
            return self._cast(*inputs, **attrs)
        halves = [x for x in inputs if is_half(x.dtype)]
        stay_exact = _only_moves(op, attrs) and self._carried.keys().isdisjoint(halves)
        if not halves or stay_exact or op == "bitcast":
            return super().emit(op, *inputs, **attrs)
        infer = PRIMITIVES[op].infer
        assert infer is not None
        declared = infer(*inputs, **attrs).dtype
        return ops.cast(super().emit(op, *map(ops.widen, inputs), **attrs), declared)

    def value(self, operand: Operand, dtype: DType) -> Value:
        if is_half(dtype) and not isinstance(operand, Value | Expr):
            return self._cast(super().value(operand, F32), dtype=dtype)
        return super().value(operand, dtype)

    def rounded(self, x: Value) -> Value:
        """`x` with no more digits than its type has."""
        return super().emit("cast", self._carried[x], dtype=x.dtype) if x in self._carried else x

    def _cast(self, x: Value, *, dtype: DType) -> Value:
        if x in self._carried:
            x = ops.cast(self._carried[x], F32)
        if x.dtype == dtype:
            return x
        if not is_half(dtype) or _is_exact(x, dtype):
            return super().emit("cast", x, dtype=dtype)
        if (x, dtype) not in self._narrowed:
            (narrow,) = self.append("cast", [x], {"dtype": dtype}, [Type(dtype, x.shape)])
            self._narrowed[x, dtype], self._carried[narrow] = narrow, x
        return self._narrowed[x, dtype]


def _only_moves(op: str, attrs: dict[str, Any]) -> bool:
    is_copy = op in ("concat", "gather", "pad", "scatter") and attrs.get("combine") is None
    return is_copy or PRIMITIVES[op].kind is Kind.VIEW


def _is_exact(x: Value, dtype: DType) -> bool:
    """A small constant that needs no rounding stays a constant, which operators may read."""
    if x.array is None or x.dtype != F32 or x.array.nbytes > SMALL_CONSTANT_BYTES:
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(x.array.astype(dtype).astype(F32), x.array, equal_nan=True)
