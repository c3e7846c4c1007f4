"""A model that is split into stages: the model that each one loads, and the edges between them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from stolon.core.ports import Port, Signature
from stolon.program.decoding import Decoding

OWNER = -1  # the process that loaded the model, as the source of its inputs and the reader of its outputs

# A file's name, and its content in pieces. A piece may be dropped from memory once the next is taken.
File: TypeAlias = tuple[str, Iterator[memoryview]]


@dataclass(frozen=True)
class Edge:
    """One tensor's way to one destination. Both ends know it by `name`, as an output and as an input."""

    number: int  # its position in `Split.edges`
    name: str
    source: int  # a stage's index, or `OWNER`
    destination: int
    port: Port  # only what holds in every run


@dataclass(frozen=True)
class Stage:
    """Times and traffic are estimates, for given or typical shapes of the inputs."""

    index: int
    nodes: int  # how many of the model's it runs, less those that only compute constants or sizes
    first_node: str
    last_node: str
    weight_bytes: int
    seconds: float  # of one run on one typical core
    bytes_in: int
    bytes_out: int
    node_names: Callable[[], Iterator[str]] = field(repr=False, compare=False)  # as a placement sees them
    # The model's file, and then its external data. It reads the source, which must still be open.
    files: Callable[[], Iterator[File]] = field(repr=False, compare=False)
    # A paged decoder's stage gets the whole model's files, and compiles a part of them.
    decoding: Decoding | None = None
    page_bytes: int = 0


@dataclass(frozen=True)
class Split:
    """Edges lead from the owner or a stage to a later stage or the owner. An unread input has none."""

    signature: Signature
    stages: tuple[Stage, ...]
    edges: tuple[Edge, ...]
    why_unpaged: str = ""
