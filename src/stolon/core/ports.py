"""A model's inputs and outputs, as it declares them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap

from stolon.core.dtypes import DType

# What an unknown size is taken to be: long enough for a sequence, and it survives the five halvings of a
# typical image network.
TYPICAL_SIZE = 64


@dataclass(frozen=True)
class Port:
    """An input or an output. A size is a number, a name or None; `shape` is None if the rank is unknown.

    If it is no plain tensor, `containers` says what the tensors lie in, outermost first: "optional",
    "sequence" or "map". A map's keys are of type `key`.
    """

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    containers: tuple[str, ...] = ()
    key: DType | None = None

    @property
    def is_boxed(self) -> bool:
        return "sequence" in self.containers or "map" in self.containers

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return " of ".join([*self.containers, f"{self.dtype}[{', '.join(sizes)}]"])


@dataclass(frozen=True)
class Metadata:
    """What a model says of itself, under onnxruntime's names."""

    producer_name: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    overridable: tuple[Port, ...]  # inputs that have an initializer, which a feed may replace
    outputs: tuple[Port, ...]
    metadata: Metadata
    counter: Port | None = None  # of the seeded random operators, which Stolon feeds by itself

    def fed(self, overridden: Collection[str]) -> list[Port]:
        """What a program takes, in its order, if feeds replace the initializers with these names."""
        replaced = (port for port in self.overridable if port.name in overridden)
        return [*self.inputs, *replaced, *filter(None, [self.counter])]


def likely_shapes(inputs: Sequence[Port], given: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    """The `given` shapes, and a guess for every other input whose rank is known.

    A named dimension takes its size from a given shape that has it. Failing that, one that leads
    some input is taken for a batch, of one, and any other is `TYPICAL_SIZE`.
    """
    named = {port.shape[0]: 1 for port in inputs if port.shape}
    for port in inputs:
        named.update(zip(port.shape or (), given.get(port.name, ()), strict=False))

    def size_of(axis: int, dimension: int | str | None) -> int:
        if isinstance(dimension, int):
            return dimension
        if dimension in (None, "?"):
            return TYPICAL_SIZE if axis else 1
        return named.get(dimension, TYPICAL_SIZE)

    return {
        port.name: tuple(given.get(port.name, starmap(size_of, enumerate(port.shape or ()))))
        for port in inputs
        if port.name in given or port.shape is not None
    }
