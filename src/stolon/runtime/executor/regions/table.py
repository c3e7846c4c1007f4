"""The launch table of a region. Its memory is planned for a range of each register, and not for one value."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from stolon.backends.cpu.abi import ONLY_START, THREADS
from stolon.backends.cpu.instructions import Assign, Halt, Instruction, Jump, Label, Load, Store, range_of
from stolon.backends.cpu.segment import SegmentTable, SizedSegment
from stolon.backends.cpu.threads import ThreadPool
from stolon.core.dims import Call, Dim, Expr, Symbol, symbols_in
from stolon.core.dtypes import I64, U8, Array
from stolon.core.memo import cached_property
from stolon.memory.arrays import view
from stolon.program.program import Launch, Lifetime, Segment
from stolon.runtime.executor.regions.scope import Namespace

LARGEST = 2**62  # beyond it, the driver's arithmetic might wrap where Python's does not

Range: TypeAlias = tuple[int, int]


class RegionTable(SegmentTable):
    """`given` slots exist before it, and it writes those that it `creates` where they are to stay.

    The `kept` ones lie in the workspace, from which they can be copied once it has run.
    """

    def __init__(
        self,
        code: Sequence[Instruction],
        names: Namespace,
        threads: ThreadPool,
        given: Collection[int],
        creates: Sequence[int],
        kept: Collection[int],
    ) -> None:
        code = [*_with_range_checks(code, names.ranged)]
        # Each instruction's place among the launches: that of the next.
        places = list(accumulate((isinstance(x, Launch) for x in code), initial=0))
        launches = tuple(x for x in code if isinstance(x, Launch))
        lives = {x.slot: x for x in _lifetimes(code, places) if names.slots[x.slot].weight is None}
        lives |= {slot: lives[slot]._replace(last=len(launches) - 1) for slot in kept}
        self.ranged = [*dict.fromkeys(x.register for x in code if isinstance(x, Halt) and x.register)]
        unused = set(names.registers).difference(self.ranged)  # as those of a body that was given up are
        segment = Segment(
            launches,
            scratch=(0, *dict.fromkeys(size for size in names.scratch if not symbols_in(size) & unused)),
            temporaries=tuple(life for slot, life in lives.items() if slot not in (*given, *creates)),
            reads=tuple(slot for slot in lives if slot in given),
            creates=tuple(creates),
        )
        super().__init__(segment, names.slots, names.weights, names.kernels, threads, code)
        self._libraries = names.libraries  # a body may drop a variant while this runs
        for dim in self._computed:
            if symbols_in(dim).intersection(self.ranged):
                self._number(dim)  # so that it is checked for overflow

    @cached_property
    def symbols(self) -> list[str]:
        return sorted(symbols_in(*self._dims) - {str(THREADS), *self.registers})

    def halted_for(self, position: int) -> str | None:
        """The register that has left its range, if that is why."""
        return self._halts[position].register

    def address_of(self, slot: int, sized: SizedSegment, workspace: int) -> int:
        return workspace + sized.arena + int(sized.offsets[self._homes[slot]])

    def move(self, position: int, arrays: tuple[Array, ...], *sides: tuple[SizedSegment, int]) -> None:
        """Takes a run that has halted from one table and workspace to another, with wider ranges."""
        (old, source), (new, destination) = sides
        self.thread_pool.run(new.address, destination, arrays, ONLY_START, 0)
        registers, words = [*self.registers.values()], [len(self._bases)]
        view(destination, I64, words)[registers] = view(source, I64, words)[registers]
        place = sum(earlier < position for earlier in self.launches)
        for home, life in enumerate(self._buffers):
            if life.first <= place <= life.last:
                shape = [old.values[self._sizes[home]]]
                before, after = (view(self.address_of(life.slot, *side), U8, shape) for side in sides)
                np.copyto(after, before)

    def _evaluate(self, bindings: Mapping[str, int]) -> list[int]:
        """The most that each can be. A register with no range is in no size, and counts as 0."""
        ranges = _Ranges(self.registers, bindings)
        return [ranges.of_dim(dim)[1] for dim in self._dims]


class _Ranges:
    """Not closures: those would call each other, and their cycle would keep a closed model's weights."""

    def __init__(self, registers: Collection[str], bindings: Mapping[str, int]) -> None:
        self._registers, self._bindings = registers, bindings
        self._known: dict[Symbol | Call, Range] = {}

    def of_dim(self, dim: Dim) -> Range:
        if not isinstance(dim, Expr):
            return dim, dim
        low = high = reach = 0
        for atoms, factor in dim.terms:
            ends = [factor]
            for atom in atoms:
                limits = self._known.get(atom) or self._known.setdefault(atom, self._of_atom(atom))
                ends = [end * limit for end in (min(ends), max(ends)) for limit in limits]
            low, high, reach = low + min(ends), high + max(ends), reach + max(map(abs, ends))
        if reach > LARGEST and low != high:
            raise OverflowError
        return low, high

    def _of_atom(self, atom: Symbol | Call) -> Range:
        if isinstance(atom, Call):
            return _call_range(atom.function, self.of_dim(atom.left), self.of_dim(atom.right))
        if atom.name in self._registers:
            low, high = (self._bindings.get(name, 0) for name in range_of(atom.name))
            return low, high
        return self._bindings[atom.name], self._bindings[atom.name]


def _with_range_checks(code: Sequence[Instruction], ranged: set[str]) -> Iterator[Instruction]:
    for instruction in code:
        yield instruction
        if isinstance(instruction, Assign | Load) and instruction.register in ranged:
            yield Halt(instruction.register)


def _call_range(function: str, left: Range, right: Range) -> Range:
    if function != "floordiv":
        low, high = map(max if function == "max" else min, left, right)
        return low, high
    divisors = {x for x in (*right, -1, 0, 1) if right[0] <= x <= right[1]}
    quotients = [a // b if b else 0 for a in left for b in divisors]
    return min(quotients), max(quotients)


def _lifetimes(code: Sequence[Instruction], places: Sequence[int]) -> list[Lifetime]:
    """A slot that a loop finds there lives until that has ended."""
    lives: dict[int, Lifetime] = {}
    labels: dict[Label, tuple[int, int]] = {}  # the place of each, and how many slots come before it
    for x, place in zip(code, places, strict=False):
        used = x.slots if isinstance(x, Launch) else [x[1].slot] if isinstance(x, Load) else []
        if isinstance(x, Store):
            used = [x.destination.slot]
        elif isinstance(x, Label):
            labels[x] = place, len(lives)
        elif isinstance(x, Jump) and x.target in labels:
            top, older = labels[x.target]
            used = [life.slot for life in [*lives.values()][:older] if life.last >= top]
        for slot in used:
            lives[slot] = Lifetime(slot, lives[slot].first if slot in lives else place, place)
    return list(lives.values())
