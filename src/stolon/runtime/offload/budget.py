"""Who may use how much of a memory limit, and who has to wait.

Everyone claims all that they will need before they allocate any of it, and nobody waits while they run.
So the pool under a budget always has room, and waiting cannot deadlock.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from stolon.core.errors import MemoryLimitError
from stolon.core.sizes import format_size
from stolon.system.finalisers import finalise
from stolon.system.interrupts import POLL_SECONDS, allowed, deferred
from stolon.system.waits import Monitor

QUEUED_SHARE = 8  # batches that wait take at most this fraction of the limit, or the runs would slow down


class Use(Enum):
    RUN = auto()
    SUBMITTED = auto()  # a batch on a stream, which goes by itself
    KEPT = auto()  # tensors and the batches of `map`, which go only when the caller moves on


@dataclass(frozen=True, eq=False)
class Need:
    nbytes: int
    shared: Mapping[Hashable, int] = field(default_factory=dict)  # weights, which runs count once
    use: Use = Use.RUN
    promised: int = 0  # the room that this batch's run will need
    queue: object = None

    def is_behind(self, other: "Need") -> bool:
        return self.queue is not None and self.queue is other.queue


class Claim:
    """Holds its part of the limit until it is released, or until nobody refers to it."""

    def __init__(self, budget: "Budget", need: Need) -> None:
        self.need = need
        budget._claims.add(entry := weakref.ref(self, budget._claims.discard))  # which Ctrl-C cannot skip
        self.release = finalise(self, budget._release, entry)


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._claims: set[weakref.ref[Claim]] = set()
        self._tickets = itertools.count()
        self.restart()

    def restart(self) -> bool:
        """With no run and nobody waiting, as in a forked child. Returns whether that ended any claim."""
        self._changed = Monitor()  # re-entrant, since a finaliser may release a claim
        self._line: set[tuple[int, int]] = set()
        ended = {x for x in self._claims.copy() if (claim := x()) and claim.need.use is not Use.KEPT}
        self._claims -= ended
        return bool(ended)

    def room(self, *uses: Use) -> int:
        """What those uses leave of the limit."""
        return self.limit - sum(need.nbytes for need in self._needs() if need.use in uses)

    @deferred()
    def admit_run(self, plan: Callable[[], Need | None], priority: int, stop: Callable[[], None]) -> Claim:
        """Runs go by priority, and then in turn. `plan` is asked again after each wait, and `stop` polled."""
        ticket = (-priority, next(self._tickets))
        try:
            with allowed():
                while not (claim := self._try_run(plan(), ticket)):
                    stop()
            return claim
        finally:
            self._leave_line(ticket)

    def admit_batch(
        self, need: Need, stop: Callable[[], None], worst_case: Callable[[], int] = lambda: 0
    ) -> Claim:
        """A batch must leave room for its own run, and for those of the batches before it."""
        while True:
            with self._changed:
                others = self._needs()
                ahead = sum(x.nbytes for x in others if x.use is Use.SUBMITTED or need.is_behind(x))
                promised = max(x.promised for x in (need, *others))
                short = need.nbytes + promised - self.room(Use.SUBMITTED, Use.KEPT)
                if short > 0 and not ahead:
                    raise self.refusal(
                        "a batch and its run", need.nbytes + promised, need.nbytes + worst_case()
                    )
                is_modest = not ahead or ahead + need.nbytes <= self.limit // QUEUED_SHARE
                if short <= 0 and is_modest and self._fits(need):
                    return Claim(self, need)
                self._changed.wait(POLL_SECONDS)
            stop()

    def keep(self, nbytes: int) -> Claim:
        """For what a run leaves behind, out of the room that it still has."""
        with self._changed:
            return Claim(self, Need(nbytes, use=Use.KEPT))

    def refusal(self, what: str, nbytes: int, enough: int = 0) -> MemoryLimitError:
        """`enough` allows for sizes that depend on data, where `nbytes` is what is known to be needed."""
        held = self.limit - self.room(Use.SUBMITTED, Use.KEPT)
        beside = f", beside {format_size(held)} in tensors, queued batches or training state" if held else ""
        needed = held + max(nbytes, enough)
        why = ", which allows for sizes that depend on data" if enough > nbytes else ""
        return MemoryLimitError(
            f"the memory limit of {format_size(self.limit)} is too small for {what}: that takes "
            f"{format_size(nbytes)}{beside}. Set memory_limit to {needed} or more{why}",
            needed,
        )

    def _try_run(self, need: Need | None, ticket: tuple[int, int]) -> Claim | None:
        """None after a short wait, if it is not this run's turn."""
        with self._changed:
            if need is None:  # it waits for streams, so it must let them by
                self._leave_line(ticket)
            else:
                self._line.add(ticket)
                if min(self._line) == ticket and self._fits(need):
                    return Claim(self, need)
            self._changed.wait(POLL_SECONDS)
        return None

    def _needs(self) -> list[Need]:
        return [claim.need for entry in self._claims.copy() if (claim := entry())]

    def _fits(self, need: Need) -> bool:
        needs = (need, *self._needs())
        shared = {key: size for each in needs for key, size in each.shared.items()}
        return sum(each.nbytes for each in needs) + sum(shared.values()) <= self.limit

    def _release(self, entry: weakref.ref[Claim]) -> None:
        with self._changed:
            self._claims.discard(entry)
            self._changed.notify_all()

    def _leave_line(self, ticket: tuple[int, int]) -> None:
        with self._changed:
            if ticket in self._line:
                self._line.remove(ticket)
                self._changed.notify_all()
