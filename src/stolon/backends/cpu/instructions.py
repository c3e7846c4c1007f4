"""What the native driver can do beside launches: keep sizes in registers, read them from tensors, and jump.

A register is a symbol. Any size or address in a launch may depend on registers, and the driver then works it
out just before that launch. So kernels know nothing of loops, branches or sizes that depend on data.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from stolon.core.dims import Dim, symbol
from stolon.core.dtypes import DType
from stolon.core.guards import Guard
from stolon.program.program import Address, Launch, Segment


class Label:
    pass


class Jump(NamedTuple):
    target: Label
    unless: Guard | None = None


class Assign(NamedTuple):
    register: str
    value: Dim


class Load(NamedTuple):
    register: str
    source: Address
    dtype: DType  # int64, int32 or bool


class Store(NamedTuple):
    destination: Address
    value: Dim  # as int64


class Halt(NamedTuple):
    """Returns to Python. With a `register`, only if that has left the range for which memory was planned."""

    register: str | None = None


class Reverse(NamedTuple):
    """Launches take their tasks backwards from here on, if `number` is odd."""

    number: Dim


Instruction: TypeAlias = Launch | Label | Jump | Assign | Load | Store | Halt | Reverse


def range_of(register: str) -> tuple[str, str]:
    """The names under which a run's bindings give it."""
    return f"{register}.low", f"{register}.high"


def loop(turn: str, conditions: Iterable[Guard], body: Iterable[Instruction]) -> list[Instruction]:
    """Counts in the register `turn`.

    Every other turn goes backwards. It then starts on the weights that the turn before ended on, which are
    still in the cache even if the whole of them does not fit.
    """
    top, end = Label(), Label()
    exits, number = [Jump(end, unless) for unless in conditions], symbol(turn)
    each_turn: list[Instruction] = [*exits, Reverse(number), *body, Assign(turn, number + 1)]
    return [Assign(turn, 0), top, *each_turn, Jump(top), end, Reverse(0)]


def instructions_of(segment: Segment, scope: str = "") -> Iterator[Instruction]:
    """`scope` starts the names of its registers."""
    for block, times in segment.blocks():
        launches, turn = segment.launches[block.start : block.stop], f"{scope}turn{block.start}"
        if times is None:
            yield from launches
        else:
            yield from loop(turn, [Guard(times, ">", symbol(turn))], (_in_turn(x, turn) for x in launches))


def _in_turn(launch: Launch, turn: str) -> Launch:
    moved = (
        Address(x.slot, x.start + x.step * symbol(turn)) if isinstance(x, Address) else x
        for x in launch.arguments
    )
    return launch._replace(arguments=tuple(moved))
