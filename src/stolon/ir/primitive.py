"""What defines a primitive: a type rule and a meaning in NumPy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from stolon.core.dims import Dim, Shape
from stolon.core.dtypes import Array, DType


class Mismatch(Exception):
    """Operands that do not fit an operation. The frontend adds the node, and says whose fault it is."""


class Typed(Protocol):
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Shape: ...


class Type(NamedTuple):
    dtype: DType
    shape: Shape


class Kind(Enum):
    SOURCE = auto()  # has no operands
    ELEMENTWISE = auto()
    VIEW = auto()  # changes how elements are addressed, and moves none
    KERNEL = auto()  # has a loop nest of its own
    HOST = auto()  # runs in NumPy; the sizes of its results may depend on data


@dataclass(frozen=True, repr=False)
class Primitive:
    """`infer` takes typed operands and `evaluate` takes arrays; both take the attributes by keyword.

    A host primitive has no `infer`: whoever emits it states the types of its results.
    """

    name: str
    kind: Kind
    infer: Callable[..., Type] | None
    evaluate: Callable[..., Any]
    random: bool = False  # never folded or merged
    deferred: bool = False  # not folded, since a pass may have a better use for its operands

    def run(self, arrays: Sequence[Array], attrs: Mapping[str, Any]) -> list[Array]:
        """The results in NumPy. Overflow and NaN are ordinary here, so they raise no warning."""
        with np.errstate(all="ignore"):
            results = self.evaluate(*arrays, **attrs)
        return [np.asarray(result) for result in (results if isinstance(results, tuple) else [results])]

    def __repr__(self) -> str:
        return self.name


def expect(condition: bool, message: str) -> None:
    if not condition:
        raise Mismatch(message)


def same_dtype(*operands: Typed) -> DType:
    dtypes = dict.fromkeys(operand.dtype for operand in operands)
    if len(dtypes) != 1:
        raise Mismatch(f"operands must have one type, but have {' and '.join(map(str, dtypes))}")
    return operands[0].dtype


def joint_shape(shapes: Sequence[Shape]) -> Shape:
    """The IR's only implicit broadcast: ranks are equal, and a literal 1 stretches."""
    if len({len(shape) for shape in shapes}) != 1:
        raise Mismatch(f"the ranks of {shapes} differ")
    joint: list[Dim] = []
    for dims in zip(*shapes, strict=True):
        sizes = {dim for dim in dims if dim != 1}
        if len(sizes) > 1:
            raise Mismatch(f"the shapes {shapes} do not broadcast")
        joint.append(sizes.pop() if sizes else 1)
    return tuple(joint)
