"""What the slots, symbols and kernels of several programs become when they share one launch table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, Protocol

from stolon.backends.cpu.abi import THREADS, TRANSFER_BLOCK
from stolon.backends.cpu.code import LinkedCode
from stolon.backends.cpu.instructions import Instruction, Jump, Label, instructions_of
from stolon.backends.cpu.threads import ThreadPool
from stolon.core.dims import Call, Dim, Expr, Shape, Symbol, ceil_div, product, substitute, symbol
from stolon.core.dtypes import BOX, Array, DType, is_native
from stolon.core.guards import Guard, dtype_code
from stolon.ir.origin import Origin
from stolon.program.program import Address, Launch, Operand, Program, Segment, Slot
from stolon.runtime.executor.request import Stop, never
from stolon.runtime.executor.resources import ModelResources


class Linked(Protocol):
    """What is read of an `Executable`."""

    program: Program
    weights: Sequence[Array]
    code: LinkedCode
    threads: ThreadPool
    resources: ModelResources
    handed_over: dict[int, int]

    def variants_of(self, body: str, stop: Stop = never) -> Sequence["Linked"]: ...


class NotNative(Exception):
    """These steps need Python, or their guards can never hold here."""


class Placed(NamedTuple):
    """A dense tensor. Or, with the type `BOX`, a sequence, whose shape is its length and its bytes."""

    address: Address
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> Dim:
        return product(self.shape) * self.dtype.itemsize

    @property
    def kind(self) -> tuple[DType, int]:
        return self.dtype, len(self.shape)

    def at(self, address: Address, offset: Dim) -> "Placed":
        return self._replace(address=address._replace(start=address.start + offset))


def copy(destination: Placed, source: Placed, origin: Origin) -> Launch:
    """As many bytes as `destination` has."""
    arguments = (nbytes := destination.nbytes), destination.address, source.address
    return Launch("copy_blocks", "copy", ceil_div(nbytes, TRANSFER_BLOCK), 1, arguments, origin, 0, ())


@dataclass
class ItemStore:
    """What a sequence has beside its items' contents, and shares with those that extend it."""

    entries: Address
    count: str  # the registers by which the two slots are sized
    nbytes: str
    kind: tuple[DType, int] | None = None  # of the items


class Namespace:
    """The table's. The slots and weights of the outermost program keep their numbers."""

    def __init__(self, outermost: Linked) -> None:
        self.slots, self.weights = list(outermost.program.slots), list(outermost.weights)
        self.kernels = {"copy_blocks": outermost.code["copy_blocks"]}
        self.libraries: set[LinkedCode] = set()  # which must outlive the kernels' addresses
        self.registers: list[str] = []
        self.ranged: set[str] = set()
        self.scratch: list[Dim] = []
        self.sequences: dict[Address, ItemStore] = {}  # by where their contents are
        self.segments = count()

    def register(self, *, signed: bool = False) -> Expr:
        """One that memory is planned by. It has a range, against which each new value is checked."""
        self.ranged.add(str(register := self.counter(signed=signed)))
        return register

    def counter(self, *, signed: bool = False) -> Expr:
        """A register with no range, on which no tensor's size may depend."""
        self.registers.append(name := f"register{len(self.registers)}")
        return symbol(name, signed=signed)

    def add_slot(self, slot: Slot) -> Address:
        self.slots.append(slot)
        return Address(len(self.slots) - 1)

    def empty(self, dtype: DType, shape: Shape) -> Placed:
        return Placed(self.add_slot(Slot(dtype, product(shape))), dtype, shape)


class Scope:
    """One use of one program. A body's has `arguments`. Its code jumps to `failed` if a guard fails."""

    def __init__(self, names: Namespace, linked: Linked, arguments: Sequence[Placed] | None = None) -> None:
        self.names, self.linked, self.failed = names, linked, Label()
        self.code: list[Instruction] = []
        self.symbols: dict[str, Dim] = {str(THREADS): linked.threads.threads}
        self._is_body = arguments is not None
        self._addresses: dict[int, Address] = {}
        self._sequences: dict[int, Placed] = {}
        self._handed_on: set[int] = set()
        self._calls: dict[Call, Dim] = {}
        for index, argument in enumerate(arguments or ()):
            self.define(index, f"in{index}", argument)

    def define(self, slot: int, name: str, value: Placed) -> None:
        """As `observe_type` does in a run."""
        self._addresses[slot], shape = value.address, value.shape
        if value.dtype == BOX:
            self._sequences[slot], shape = value, ()
        self.symbols |= {f"{name}.dtype": dtype_code(value.dtype), f"{name}.rank": len(shape)}
        self.symbols |= {f"{name}.{axis}": size for axis, size in enumerate(shape)}

    def hand_on(self, slots: Iterable[int]) -> None:
        """To something that may extend the sequences among them, which only one thing may."""
        for slot in filter(self._sequences.__contains__, slots):
            if slot in self._handed_on:
                raise NotNative
            self._handed_on.add(slot)

    def size(self, dim: Dim) -> Dim:
        def value_of(atom: Symbol) -> Dim:
            is_own = self._is_body or atom.name in self.symbols
            return self.symbols[atom.name] if is_own else symbol(atom.name, signed=atom.signed)

        return dim if isinstance(dim, int) else substitute(dim, value_of, self._calls)

    def address(self, number: int) -> Address:
        if number not in self._addresses:
            names, slot = self.names, self.linked.program.slots[number]
            slot = slot._replace(size=self.size(slot.size))
            if self._is_body and slot.weight is not None:
                names.weights.append(self.linked.weights[slot.weight])
                slot = slot._replace(weight=len(names.weights) - 1)
            if self._is_body:
                self._addresses[number] = names.add_slot(slot)
            else:
                self._addresses[number], names.slots[number] = Address(number), slot
        return self._addresses[number]

    def placed(self, operand: Operand) -> Placed:
        if operand.slot in self._sequences:
            return self._sequences[operand.slot]
        if not is_native(dtype := self.linked.program.slots[operand.slot].dtype):
            raise NotNative
        return Placed(self.address(operand.slot), dtype, tuple(map(self.size, operand.shape)))

    def check(self, guards: Sequence[Guard]) -> None:
        """Those of its program."""
        for guard in guards:
            self.require(Guard(self.size(guard.left), guard.relation, self.size(guard.right)))

    def require(self, guard: Guard) -> None:
        if not isinstance(difference := guard.left - guard.right, int):
            self.code.append(Jump(self.failed, unless=guard))
        elif not Guard(difference, guard.relation, 0).holds({}):
            raise NotNative

    def add_segment(self, segment: Segment) -> None:
        number = next(self.names.segments)
        self.names.libraries.add(self.linked.code)

        def argument(x: Address | Dim) -> Address | Dim:
            if not isinstance(x, Address):
                return self.size(x)
            slot, start, _ = self.address(x.slot)
            return Address(slot, start + self.size(x.start), self.size(x.step))

        def moved(launch: Launch) -> Launch:
            self.names.kernels[kernel := f"{launch.kernel}@{number}"] = self.linked.code[launch.kernel]
            return Launch(
                kernel,
                launch.family,
                self.size(launch.units),
                self.size(launch.grain),
                tuple(map(argument, launch.arguments)),
                launch.origin,
                self.size(launch.flops),
                tuple((origin, self.size(extent)) for origin, extent in launch.checks),
                in_place=tuple((self.address(a).slot, self.address(b).slot) for a, b in launch.in_place),
            )

        repeats = tuple(x._replace(times=self.size(x.times)) for x in segment.repeats)
        self.names.scratch += map(self.size, segment.scratch)
        inlined = segment._replace(launches=tuple(map(moved, segment.launches)), repeats=repeats)
        self.code += instructions_of(inlined, f"{number}/")
