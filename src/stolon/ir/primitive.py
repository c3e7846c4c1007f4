"""What defines a primitive, a type rule and a meaning in NumPy, and how one is run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from stolon.core.dims import Dim, Expr, Shape, evaluate
from stolon.core.dtypes import Array, DType
from stolon.core.errors import InputError, MemoryLimitError, ModelError
from stolon.core.guards import Bindings, observe_type, observe_values
from stolon.ir.origin import Origin
from stolon.ir.window import Window

Call: TypeAlias = Callable[[str, Sequence[Array]], list[Array]]  # runs the body of that name
Empty: TypeAlias = Callable[[Sequence[int], DType], Array]  # as `np.empty`, but within the memory limit
_TOO_LARGE = ("iterator is too large", "array is too big")  # NumPy's words for sizes beyond 64 bits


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

    A host primitive may have no `infer`: whoever emits it then states the types of its results.
    """

    name: str
    kind: Kind
    infer: Callable[..., Type] | None
    evaluate: Callable[..., Any]
    # Takes what `evaluate` does, and gives the most bytes that it allocates, beside results of known sizes.
    temporary_bytes: Callable[..., int] = lambda *operands, **attrs: 0
    random: bool = False  # never folded or merged
    deferred: bool = False  # not folded, since a pass may have a better use for its operands
    cpu_only: bool = False  # GPUs have no kernel for it, so it is placed on the CPU

    def run(self, arrays: Sequence[Array], attrs: Mapping[str, Any]) -> list[Array]:
        """The results in NumPy. Overflow and NaN are ordinary here, so they raise no warning."""
        with np.errstate(all="ignore"):
            results = self.evaluate(*arrays, **attrs)
        if "bodies" in attrs:  # whose results may lie on a GPU
            return list(results)
        return [np.asarray(result) for result in (results if isinstance(results, tuple) else [results])]

    def __repr__(self) -> str:
        return self.name


def per_element(nbytes: int) -> Callable[..., int]:
    """A `temporary_bytes` in proportion to the largest operand."""
    return lambda *operands, **attrs: nbytes * max((x.size for x in operands), default=0)


def expect(condition: bool, message: str) -> None:
    if not condition:
        raise Mismatch(message)


def same_dtype(*operands: Typed) -> DType:
    dtypes = dict.fromkeys(operand.dtype for operand in operands)
    if len(dtypes) != 1:
        raise Mismatch(f"operands must have one type, but have {' and '.join(map(str, dtypes))}")
    return operands[0].dtype


def joint_shape(shapes: Sequence[Shape]) -> Shape:
    """The IR's only implicit broadcast: ranks are equal, and only a literal 1 expands."""
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    if len({len(shape) for shape in shapes}) != 1:
        raise Mismatch(f"the ranks of {shapes} differ")
    joint: list[Dim] = []
    for dims in zip(*shapes, strict=True):
        sizes = {dim for dim in dims if dim != 1}
        if len(sizes) > 1:
            raise Mismatch(f"the shapes {shapes} do not broadcast")
        joint.append(sizes.pop() if sizes else 1)
    return tuple(joint)


def run_primitive(
    primitive: Primitive,
    operands: Sequence[Array],
    attrs: Mapping[str, Any],
    origin: Origin,
    label: str | None,
    bindings: Bindings,
    call: Call | None = None,
    empty: Empty = np.empty,
) -> list[Array]:
    """Run one node, and add what it reveals to `bindings`."""
    services = {"call": call, "empty": empty} if "bodies" in attrs else {}
    try:
        results = primitive.run(operands, resolved(attrs, bindings) | services)
    except (MemoryError, OverflowError, IndexError, ValueError) as error:
        if isinstance(error, MemoryError | OverflowError) or str(error).startswith(_TOO_LARGE):
            raise MemoryLimitError(f"{origin} needs more memory than there is: {error}") from error
        raise InputError(f"{origin}: {error}") from error
    except TypeError as error:
        raise ModelError(f"{origin} does not take inputs of these types: {error}") from error
    if label is not None:
        if primitive.name == "bind":
            observe_values(bindings, label, operands[0])
        for index, result in enumerate(results):
            observe_type(bindings, f"{label}/{index}", result)
    return results


def resolved(attrs: Mapping[str, Any], bindings: Bindings) -> dict[str, Any]:
    return {name: _resolved(attribute, bindings) for name, attribute in attrs.items()}


def _resolved(attribute: Any, bindings: Bindings) -> Any:
    if isinstance(attribute, tuple):
        parts: Iterable[Any] = (_resolved(part, bindings) for part in attribute)
        return Window(*parts) if isinstance(attribute, Window) else tuple(parts)
    return evaluate(attribute, bindings) if isinstance(attribute, Expr) else attribute
