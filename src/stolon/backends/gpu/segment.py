"""A segment as the calls that a GPU's queue is given."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stolon.backends.gpu.device import Gpu, GpuArray
from stolon.backends.gpu.driver import DeviceAddress, Module
from stolon.backends.layout import LaunchTable, Sized
from stolon.core.dtypes import Array
from stolon.core.memo import cached_property
from stolon.program.program import Address, Segment, Slot

STATUS_BYTES = 8
_WEIGHT, _WORKSPACE, _ARRAYS = range(3)  # what an address is relative to


class _Argument(NamedTuple):
    """`start` and `step` are the numbers of expressions."""

    start: int
    step: int
    base: int | None = None  # if it is an address
    home: int | None = None  # its buffer in the arena
    fixed: int = 0


class GpuCall(NamedTuple):
    number: int  # of the launch in its segment
    groups: int
    arguments: list[int]


@dataclass(frozen=True, eq=False)
class SizedCalls(Sized):
    values: list[int]
    offsets: list[int]
    turns: list[tuple[range, int]]  # runs of launches, and how often each is gone through

    @cached_property
    def order(self) -> list[tuple[int, int]]:
        """Each launch with its turn."""
        return [(number, turn) for run, times in self.turns for turn in range(times) for number in run]


class GpuTable(LaunchTable):
    """The workspace starts with the status. `weights` are by slot, and empty under a memory limit."""

    header_bytes = 256

    def __init__(
        self,
        segment: Segment,
        slots: Sequence[Slot],
        weights: Mapping[int, GpuArray],
        gpu: Gpu,
        module: Module,
    ) -> None:
        super().__init__(segment, slots, threads=1)
        self.gpu, self.module, self._weights = gpu, module, weights
        self.has_checks = any(launch.checks for launch in segment.launches)
        arrays = {slot: _ARRAYS + i for i, slot in enumerate((*segment.reads, *segment.creates))}

        def pointer(address: Address) -> _Argument:
            slot, where = address.slot, _Argument(self._number(address.start), self._number(address.step))
            if slot in self._homes:
                return where._replace(base=_WORKSPACE, home=self._homes[slot])
            if slot in arrays:
                return where._replace(base=arrays[slot])
            return where._replace(base=_WEIGHT, fixed=weights[slot].address if weights else 0)

        self._groups = [self._number(launch.units) for launch in segment.launches]
        self._arguments = [
            [
                pointer(x) if isinstance(x, Address) else _Argument(self._number(x), 0)
                for x in launch.arguments
            ]
            for launch in segment.launches
        ]
        self._blocks = [(x, self._number(1 if times is None else times)) for x, times in segment.blocks()]

    def calls(
        self, sized: SizedCalls, part: slice, workspace: int, addresses: Sequence[int]
    ) -> Iterator[GpuCall]:
        """Those of a part of `sized.order` that have any work. `addresses` are its reads' and results'."""
        values, bases = sized.values, (0, workspace + self.header_bytes, *addresses)

        def resolved(x: _Argument, turn: int) -> int:
            if x.base is None:
                return values[x.start]
            place = x.fixed if x.home is None else sized.offsets[x.home]
            return DeviceAddress(bases[x.base] + place + values[x.start] + turn * values[x.step])

        for number, turn in sized.order[part]:
            if (groups := values[self._groups[number]]) > 0:
                yield GpuCall(number, groups, [resolved(x, turn) for x in self._arguments[number]])

    def _fill_in(self, values: list[int], offsets: Array, height: int, counts: tuple[int, ...]) -> SizedCalls:
        turns = [(block, values[times]) for block, times in self._blocks]
        return SizedCalls(self.header_bytes + height, counts, values, offsets.tolist(), turns)
