"""What a name in a graph can stand for while it is lowered, and hints at what a run will put there."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx

from stolon.core.boxes import box
from stolon.core.dims import Dim, symbols_in
from stolon.core.dtypes import ABSENT, BOX, DType
from stolon.frontend.model_file import dtype_of
from stolon.ir.graph import Builder, Value


@dataclass(frozen=True)
class TypeHint:
    """A type, with None for what is unknown. It is guarded, so a wrong one only costs a compilation."""

    dtype: DType | None = None
    shape: tuple[Dim | None, ...] | None = None
    element: "TypeHint | None" = None  # of a sequence

    @staticmethod
    def sequence(element: "TypeHint") -> "TypeHint":
        return TypeHint(BOX, (), element.without_sizes())

    def without_sizes(self) -> "TypeHint":
        return TypeHint(self.dtype, None if self.shape is None else (None,) * len(self.shape))

    def over(self, symbols: Collection[str]) -> "TypeHint":
        """Forgets the sizes that need any other symbols."""
        if self.shape is None:
            return self
        kept = (None if size is None or not symbols_in(size) <= set(symbols) else size for size in self.shape)
        return TypeHint(self.dtype, tuple(kept), self.element)

    def __or__(self, other: "TypeHint") -> "TypeHint":
        """For what may be either. Where their types or ranks differ, this one is the likelier."""
        if self.dtype is None or self.dtype == ABSENT:
            return self if other.dtype is None else other
        shape = other.shape if self.shape is None else self.shape
        if shape is not None and other.shape is not None and len(shape) == len(other.shape):
            shape = tuple(a if a == b else None for a, b in zip(shape, other.shape, strict=True))
        element = self.element | other.element if self.element and other.element else self.element
        return TypeHint(self.dtype, shape, element)


@dataclass(frozen=True)
class Items:
    """A sequence of known length. Its operators cost nothing, and kernels fuse across them."""

    values: tuple[Value, ...]
    element: TypeHint


@dataclass(frozen=True)
class Boxed:
    """A sequence or a map that only a run can look into."""

    value: Value
    element: TypeHint


# Any of ONNX's values. An optional is its element, or None.
AnyValue: TypeAlias = Value | Items | Boxed | None


def hint_of(item: AnyValue) -> TypeHint:
    if item is None:
        return TypeHint(ABSENT, ())
    return TypeHint(item.dtype, item.shape) if isinstance(item, Value) else TypeHint.sequence(item.element)


def declared(type_: onnx.TypeProto) -> TypeHint:
    match type_.WhichOneof("value"):
        case "tensor_type":
            tensor = type_.tensor_type
            sizes = (dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
            dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
            return TypeHint(dtype, tuple(sizes) if tensor.HasField("shape") else None)
        case "sequence_type":
            return TypeHint.sequence(declared(type_.sequence_type.elem_type))
        case "optional_type":
            return declared(type_.optional_type.elem_type)
        case "map_type":
            return TypeHint(BOX, ())
    return TypeHint()


def onnx_type(hint: TypeHint) -> onnx.TypeProto:
    if hint.element is not None and hint.element.dtype not in (None, BOX):
        return onnx.helper.make_sequence_type_proto(onnx_type(hint.element))
    if hint.dtype is None or hint.dtype in (ABSENT, BOX):
        return onnx.TypeProto()
    sizes = None if hint.shape is None else [size if isinstance(size, int) else None for size in hint.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(hint.dtype), sizes)


def to_value(builder: Builder, item: AnyValue) -> Value:
    """The form in which a run holds it."""
    if item is None:
        return builder.constant(box(None))
    if isinstance(item, Items):
        return builder.host("sequence", item.values, [(BOX, ())])[0]
    return item.value if isinstance(item, Boxed) else item


def from_value(value: Value, hint: TypeHint) -> AnyValue:
    if value.dtype == BOX:
        return Boxed(value, hint.element or TypeHint())
    return None if value.dtype == ABSENT else value


def host(
    builder: Builder, op: str, inputs: Sequence[AnyValue], results: Sequence[TypeHint], **attrs: Any
) -> list[AnyValue]:
    """`Builder.host`, for sequences and optionals too."""
    operands = [to_value(builder, item) for item in inputs]
    values = builder.host(op, operands, [(hint.dtype, hint.shape) for hint in results], **attrs)
    return [from_value(value, hint) for value, hint in zip(values, results, strict=True)]
