"""What a name in a graph can stand for while it is lowered, and guesses at what a run will put there."""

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
class Guess:
    """A type, with None for what is unknown. It is guarded, so a wrong one only costs a compilation."""

    dtype: DType | None = None
    shape: tuple[Dim | None, ...] | None = None
    element: "Guess | None" = None  # of a sequence

    @staticmethod
    def sequence(element: "Guess") -> "Guess":
        return Guess(BOX, (), element.without_sizes())

    def without_sizes(self) -> "Guess":
        return Guess(self.dtype, None if self.shape is None else (None,) * len(self.shape))

    def over(self, symbols: Collection[str]) -> "Guess":
        """Forgets the sizes that need any other symbols."""
        if self.shape is None:
            return self
        kept = (None if size is None or not symbols_in(size) <= set(symbols) else size for size in self.shape)
        return Guess(self.dtype, tuple(kept), self.element)

    def __or__(self, other: "Guess") -> "Guess":
        """For what may be either. Where their types or ranks differ, this one is the likelier."""
        if self.dtype is None or self.dtype == ABSENT:
            return self if other.dtype is None else other
        shape = other.shape if self.shape is None else self.shape
        if shape is not None and other.shape is not None and len(shape) == len(other.shape):
            shape = tuple(a if a == b else None for a, b in zip(shape, other.shape, strict=True))
        element = self.element | other.element if self.element and other.element else self.element
        return Guess(self.dtype, shape, element)


@dataclass(frozen=True)
class Items:
    """A sequence of known length. Its operators cost nothing, and kernels fuse across them."""

    values: tuple[Value, ...]
    element: Guess


@dataclass(frozen=True)
class Boxed:
    """A sequence or a map that only a run can look into."""

    value: Value
    element: Guess


# An optional is its element, or None.
Datum: TypeAlias = Value | Items | Boxed | None


def guess_of(datum: Datum) -> Guess:
    if datum is None:
        return Guess(ABSENT, ())
    return Guess(datum.dtype, datum.shape) if isinstance(datum, Value) else Guess.sequence(datum.element)


def declared(type_: onnx.TypeProto) -> Guess:
    match type_.WhichOneof("value"):
        case "tensor_type":
            tensor = type_.tensor_type
            sizes = (dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
            dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
            return Guess(dtype, tuple(sizes) if tensor.HasField("shape") else None)
        case "sequence_type":
            return Guess.sequence(declared(type_.sequence_type.elem_type))
        case "optional_type":
            return declared(type_.optional_type.elem_type)
        case "map_type":
            return Guess(BOX, ())
    return Guess()


def onnx_type(guess: Guess) -> onnx.TypeProto:
    if guess.element is not None and guess.element.dtype not in (None, BOX):
        return onnx.helper.make_sequence_type_proto(onnx_type(guess.element))
    if guess.dtype is None or guess.dtype in (ABSENT, BOX):
        return onnx.TypeProto()
    sizes = None if guess.shape is None else [size if isinstance(size, int) else None for size in guess.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(guess.dtype), sizes)


def to_value(builder: Builder, datum: Datum) -> Value:
    """The form in which a run holds it."""
    if datum is None:
        return builder.constant(box(None))
    if isinstance(datum, Items):
        return builder.host("sequence", datum.values, [(BOX, ())])[0]
    return datum.value if isinstance(datum, Boxed) else datum


def from_value(value: Value, guess: Guess) -> Datum:
    if value.dtype == BOX:
        return Boxed(value, guess.element or Guess())
    return None if value.dtype == ABSENT else value


def host(
    builder: Builder, op: str, inputs: Sequence[Datum], results: Sequence[Guess], **attrs: Any
) -> list[Datum]:
    """`Builder.host`, for sequences and optionals too."""
    operands = [to_value(builder, datum) for datum in inputs]
    values = builder.host(op, operands, [(guess.dtype, guess.shape) for guess in results], **attrs)
    return [from_value(value, guess) for value, guess in zip(values, results, strict=True)]
