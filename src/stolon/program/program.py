"""A compiled model. Tensors are numbered slots, and sizes are expressions of the symbolic dimensions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from stolon.core.dims import Dim, Shape
from stolon.core.dtypes import DType
from stolon.core.guards import Guard
from stolon.core.ports import Signature
from stolon.ir.origin import Origin

CPU = "cpu"
LOOKUP = "lookup"  # the family of a launch that only copies a weight's rows, picked by a slot of indices
TRANSFER = "transfer"  # that of the launches which offloading adds, to move bytes from or to a file


class Slot(NamedTuple):
    """Memory for one dense tensor. Slot i of a program holds input i at the start."""

    dtype: DType
    size: Dim  # in elements
    weight: int | None = None  # its place among the stored weights, if it is one
    device: str = CPU  # an input's is the CPU, wherever it is fed


class Address(NamedTuple):
    """A kernel's argument that points to a slot."""

    slot: int
    start: Dim = 0  # in bytes
    step: Dim = 0  # the bytes by which it moves each time that its launch is repeated


class Pieces(NamedTuple):
    """A launch that can be run on a few of its weight's `total` equal pieces at a time.

    Its units are proportional to their number. Two of its arguments give the first piece and that number,
    and the weight's address is then that of the first piece.
    """

    slot: int
    total: int
    first_argument: int
    count_argument: int


class Launch(NamedTuple):
    """A kernel over `units` independent pieces of work, which threads take `grain` at a time."""

    kernel: str
    family: str
    units: Dim
    grain: Dim
    arguments: tuple[Address | Dim, ...]
    origin: Origin
    flops: Dim
    checks: tuple[tuple[Origin, Dim], ...]  # each index that it checks: whose it is, and the axis's size
    writes: tuple[int, ...] = ()  # slots. Several launches may each write a part of one
    pieces: Pieces | None = None
    # Slots (source, result) that may be the same memory: each element is read just where it is written.
    in_place: tuple[tuple[int, int], ...] = ()
    # A lookup's table is [panel][element of a row][row of the panel], with this many rows to a panel.
    panel_width: int = 1

    @property
    def slots(self) -> list[int]:
        return [argument.slot for argument in self.arguments if isinstance(argument, Address)]

    def on_pieces(self, first: int, count: int) -> "Launch":
        assert self.pieces is not None
        arguments, whole = list(self.arguments), self.pieces.total
        arguments[self.pieces.first_argument], arguments[self.pieces.count_argument] = first, count
        units, flops = self.units // whole * count, self.flops * count // whole
        return self._replace(units=units, flops=flops, arguments=tuple(arguments))


class Lifetime(NamedTuple):
    """A slot that lives in a segment's arena, from its `first` launch to its `last`."""

    slot: int
    first: int
    last: int


class Repeat(NamedTuple):
    """The launches from `first` to `last` run `times` times over. Repeats do not nest."""

    first: int
    last: int
    times: Dim


def lifetimes(launches: Sequence[Launch], repeats: Sequence[Repeat]) -> dict[int, Lifetime]:
    """Of every slot, by first use. One that a repeat uses lives through all of it."""
    spans = {i: (first, last) for first, last, _ in repeats for i in range(first, last + 1)}
    lives: dict[int, Lifetime] = {}
    for position, launch in enumerate(launches):
        first, last = spans.get(position, (position, position))
        for slot in launch.slots:
            lives[slot] = Lifetime(slot, lives[slot].first if slot in lives else first, last)
    return lives


class Segment(NamedTuple):
    """Launches that run back to back with no Python between them."""

    launches: tuple[Launch, ...]
    scratch: tuple[Dim, ...]  # each thread needs the largest of these, in bytes
    temporaries: tuple[Lifetime, ...]
    reads: tuple[int, ...]  # slots that exist before it
    creates: tuple[int, ...]  # slots that outlive it
    repeats: tuple[Repeat, ...] = ()
    device: str = CPU  # of its kernels, and of all their slots
    overwrites_state: bool = False  # then it is the last step, and waits for all others

    def blocks(self) -> Iterator[tuple[range, Dim | None]]:
        """The positions of each repeat with its times, and of each other launch with None, in order."""
        repeats, position = {repeat.first: repeat for repeat in self.repeats}, 0
        while position < len(self.launches):
            _, last, times = repeats.get(position, (position, position, None))
            yield range(position, last + 1), times
            position = last + 1


class Operand(NamedTuple):
    """A slot, seen as a tensor."""

    slot: int
    shape: Shape


class HostCall(NamedTuple):
    """A primitive that runs in NumPy. If it has a label, it yields bindings, and `guards` must then hold."""

    op: str
    attrs: dict[str, Any]
    operands: tuple[Operand, ...]
    creates: tuple[int, ...]
    origin: Origin
    label: str | None
    guards: tuple[Guard, ...]
    device: str = CPU  # a branch or a loop leaves its tensors there, and the host only steers it

    @property
    def reads(self) -> tuple[int, ...]:
        return tuple(operand.slot for operand in self.operands)

    @property
    def bodies(self) -> tuple[str, ...]:
        """The names of the programs that it runs, if it is a branch or a loop."""
        return tuple(self.attrs.get("bodies", ()))


class Copy(NamedTuple):
    """Carries a slot to another device, for all its readers there. `origin` is the first of those."""

    source: int
    destination: int
    origin: Origin

    @property
    def reads(self) -> tuple[int, ...]:
        return (self.source,)

    @property
    def creates(self) -> tuple[int, ...]:
        return (self.destination,)


Step: TypeAlias = Segment | HostCall | Copy


class Specialisation(NamedTuple):
    """Which variant of which graph a program is."""

    bindings: dict[str, int]
    overridden: tuple[str, ...] = ()  # initializers that feeds replace; they follow the required inputs
    body: str = ""  # its name, if it is the body of a branch or a loop
    parent: "Specialisation | None" = None  # of a program that runs that body, whose lowering leads to it


class Independent(NamedTuple):
    """A dimension along which any range of the inputs gives the same range of the outputs.

    Each input and output has it as the axis given here, or does not depend on it. An output's axis may be a
    multiple of it, with the elements of each position side by side.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


class Donation(NamedTuple):
    """State: an input whose memory takes an output. Both are positions."""

    input: int
    output: int
    in_place: bool  # kernels write that memory, and must be given it. Otherwise the output is copied there


@dataclass(frozen=True)
class Program:
    signature: Signature  # the whole model's
    specialisation: Specialisation
    fallback_ops: tuple[str, ...]  # its bodies' too
    guards: tuple[Guard, ...]
    slots: tuple[Slot, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Operand, ...] | None  # None if the steps only gather the bindings that compiling needs
    objects: tuple[bytes, ...]  # the kernels' machine code
    driver: bytes  # the thread pool's
    texts: dict[int, tuple[str, ...]]  # constant tensors of strings, by slot
    independent: tuple[Independent, ...] = ()
    gpu_code: dict[str, bytes] = field(default_factory=dict)  # by device
    donations: tuple[Donation, ...] = ()
    page_bytes: int = 0  # of one page, if it is a decoder whose key-value cache lies in pages
    why_unpaged: str = ""  # if it is a decoder for which pages were tried in vain

    @property
    def output_slots(self) -> list[int]:
        return [output.slot for output in self.outputs or ()]

    @property
    def calls(self) -> list[HostCall]:
        return [step for step in self.steps if isinstance(step, HostCall)]

    @property
    def all_guards(self) -> list[Guard]:
        """In the order in which a run checks them."""
        return [*self.guards, *(guard for call in self.calls for guard in call.guards)]

    @property
    def bodies(self) -> list[str]:
        return [*dict.fromkeys(body for call in self.calls for body in call.bodies)]
