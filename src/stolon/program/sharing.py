"""Which temporaries of a segment are the same memory, because a kernel writes one over another."""

from collections.abc import Sequence
from typing import NamedTuple

from stolon.program.program import Address, Launch, Lifetime, Segment, Slot


class Sharing(NamedTuple):
    """The arena's buffers. Slots keep their names, so this is worked out anew for any order of launches."""

    buffers: list[Lifetime]  # each under the first slot that it holds
    homes: dict[int, int]  # each temporary's place among them


def share_in_place(segment: Segment, slots: Sequence[Slot]) -> Sharing:
    """A result takes over a source's buffer if the launch allows it, ends the one and begins the other."""
    lives = {life.slot: life for life in segment.temporaries}
    repeated = {position for first, last, _ in segment.repeats for position in range(first, last + 1)}
    buffers: list[Lifetime] = []
    homes: dict[int, int] = {}
    taken: set[int] = set()

    def can_take(source: int, life: Lifetime) -> bool:
        if source not in homes or source in taken or lives[source].last != life.first:
            return False
        old, new = slots[source], slots[life.slot]
        return (old.size, old.dtype.itemsize) == (new.size, new.dtype.itemsize)

    for life in sorted(segment.temporaries, key=lambda life: life.first):
        sources = [] if life.first in repeated else overwritable(segment.launches[life.first], life.slot)
        if (source := next((slot for slot in sources if can_take(slot, life)), None)) is None:
            homes[life.slot] = len(buffers)
            buffers.append(life)
        else:
            home = homes[life.slot] = homes[source]
            buffers[home] = buffers[home]._replace(last=life.last)
            taken.add(source)
    return Sharing(buffers, homes)


def overwritable(launch: Launch, result: int) -> list[int]:
    """The slots that `result` may overwrite. The kernel promised nothing of a second or a shifted address."""

    def is_plain(slot: int) -> bool:
        return [x for x in launch.arguments if isinstance(x, Address) and x.slot == slot] == [Address(slot)]

    return [old for old, new in launch.in_place if new == result and is_plain(old) and is_plain(new)]
