"""Deals rows out to subgroups of threads. A work-group holds one subgroup or several."""

from collections.abc import Callable
from typing import NamedTuple

from stolon.codegen.builder import arithmetic
from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.gpu.kernel import WARP, GpuKernel
from stolon.core.dims import Dim, bounds, ceil_div
from stolon.core.dtypes import DType

FAN_IN = 16  # values that one thread combines between two barriers
USUAL_SUBGROUP = 64  # when neither the rows nor their length are known


class SubgroupLayout(NamedTuple):
    """`along_rows` makes a subgroup's members neighbours. Otherwise neighbours work on neighbouring rows."""

    rows: Dim
    size: int
    subgroups: int
    along_rows: bool

    @staticmethod
    def of(rows: Dim, length: Dim, share: int, along_rows: bool, largest_group: int) -> "SubgroupLayout":
        """Each member gets `share` elements of its row, or more if the subgroup can grow no further."""
        most_rows = _power_of_two(bounds(rows)[1])
        if not along_rows:
            limit = max(largest_group // min(most_rows, WARP), 1)
        elif isinstance(length, int) or most_rows <= largest_group:
            limit = largest_group
        else:
            limit = min(largest_group, USUAL_SUBGROUP)
        size = min(limit, _power_of_two(-(-bounds(length)[1] // share)))
        return SubgroupLayout(rows, size, min(largest_group // size, most_rows), along_rows)

    @property
    def groups(self) -> Dim:
        return ceil_div(self.rows, self.subgroups)


def _power_of_two(at_least: int) -> int:
    return 1 << (max(at_least, 1) - 1).bit_length()


class Subgroup:
    """This thread's. With several `parts`, each row has that many subgroups, in different work-groups."""

    def __init__(self, k: GpuKernel, layout: SubgroupLayout, parts: Dim = 1) -> None:
        self.k, self.size = k, layout.size
        self.part, group = k.groups([parts, layout.groups], layout.size * layout.subgroups)
        if layout.along_rows:
            subgroup, self.member = k.unravel(k.thread, [layout.subgroups, layout.size])
        else:
            self.member, subgroup = k.unravel(k.thread, [layout.size, layout.subgroups])
        self.row = group * layout.subgroups + subgroup
        self.has_row = layout.rows % layout.subgroups == 0 or k.within(self.row, layout.rows)
        self._first, self._step = (
            (subgroup * layout.size, 1) if layout.along_rows else (subgroup, layout.subgroups)
        )
        self._boards: dict[tuple[DType, int], Pointer] = {}

    def total(self, combine: str, value: Reg) -> Reg:
        """The members' values combined, for each of them. Every thread of the group must come here."""
        if self.size == 1:
            return value
        if self.k.has_shuffles and self._step == 1:
            return self._total_by_shuffles(combine, value)
        k, posted = self.k, self.post(value)
        if self.size > FAN_IN:
            partial = k.variable(value)
            with k.when(self.member < FAN_IN):
                own = [posted(self.member + start) for start in range(0, self.size, FAN_IN)]
                partial.set(_pairwise(combine, own))
            posted = self.post(partial.get(), board=1)
        return _pairwise(combine, [posted(member) for member in range(min(self.size, FAN_IN))])

    def post(self, value: Reg, board: int = 0) -> Callable[[Index], Reg]:
        """Show `value` to the subgroup. Gives a way to read any member's. It is a barrier."""
        key = value.dtype, board
        if key not in self._boards:
            self._boards[key] = self.k.local(value.dtype, self.k.grain)
        elif next(reversed(self._boards)) == key:  # no barrier has come since it was last read
            self.k.barrier()
        shared = self._boards[key] = self._boards.pop(key)
        shared[self.k.thread] = value
        self.k.barrier()
        return lambda member: shared[self._first + member * self._step]

    def _total_by_shuffles(self, combine: str, value: Reg) -> Reg:
        """A subgroup that fits a warp needs no local memory and no barrier."""
        for bit in range(min(self.size, WARP).bit_length() - 1):
            value = arithmetic.apply(combine, value, self.k.shuffled(value, 1 << bit))
        if self.size <= WARP:
            return value
        posted = self.post(value)
        return _pairwise(combine, [posted(member) for member in range(0, self.size, WARP)])


def _pairwise(combine: str, values: list[Reg]) -> Reg:
    while len(values) > 1:
        values = [arithmetic.apply(combine, a, b) for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]
