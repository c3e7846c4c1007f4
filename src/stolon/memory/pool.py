"""The memory of one runtime on one device."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import accumulate

from stolon.core.errors import DeviceError, MemoryLimitError, StolonError
from stolon.memory.free_list import Span
from stolon.memory.planner import ALIGNMENT, aligned
from stolon.memory.regions import Allocator, Regions
from stolon.system import forks
from stolon.system.finalisers import finalise
from stolon.system.interrupts import deferred
from stolon.system.pages import PAGE, Pages

ELSEWHERE = 0  # the region of a charge


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Block:
    address: int
    size: int
    region: int


@dataclass(frozen=True)
class MemoryStats:
    """In bytes, but for the count of `blocks` in use. `reserved` is `used + idle + released`."""

    used: int = 0
    idle: int = 0
    released: int = 0  # idle, and given back to the system by `trim`
    reserved: int = 0
    peak_used: int = 0
    peak_reserved: int = 0
    blocks: int = 0

    def __add__(self, other: "MemoryStats") -> "MemoryStats":
        return MemoryStats(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        return f"{self.used:,} bytes used in {self.blocks} blocks, {self.idle:,} idle, of {self.reserved:,}"


class Pool:
    """Lends blocks to any thread, and keeps any limit.

    A block is free once nobody refers to it. No Python code runs at that moment, so Ctrl-C cannot lose one.
    """

    def __init__(
        self,
        allocator: Allocator | None = None,
        on_change: Callable[[], None] = lambda: None,
        headroom: float = 1,
    ) -> None:
        # Room to grow costs nothing in the system's pages.
        self._regions = Regions(Pages(), headroom=2) if allocator is None else Regions(allocator, headroom)
        self._on_change = on_change
        self._live: dict[weakref.ref[Block], Span] = {}
        self.used = self._peak_used = self._peak_reserved = 0
        self._dropped: deque[weakref.ref[Block]] = deque()  # for the next holder of the lock
        self._closed = self._untidy = False
        self._spares: list[Block] = []
        self._limit: int | None = None
        self._reclaim: Callable[[], bool] = lambda: False
        self._charged = 0
        self._lock = threading.Lock()
        forks.watch(self)

    def after_fork(self) -> None:
        if self._lock.locked():
            self._lock = threading.Lock()
            self._repair()

    def limit_to(self, nbytes: int, reclaim: Callable[[], bool]) -> None:
        """From now on every allocation has a region to itself, so that no gap holds memory that is needed.

        `reclaim` lets go of something that can be had again, or returns False.
        """
        self._limit, self._reclaim = nbytes, reclaim

    def charge(self, nbytes: int, owner: object) -> Block:
        """Count memory that lies elsewhere, until the block is freed."""
        with self._settled():
            self._make_room(nbytes, owner)
            self._charged += nbytes
            return self._claim(0, nbytes, ELSEWHERE)

    def allocate(self, nbytes: int, owner: object, *, persistent: bool = False) -> Block:
        return self.allocate_together([nbytes], owner, persistent=persistent)[0]

    def allocate_together(
        self, sizes: Sequence[int], owner: object, *, persistent: bool = False
    ) -> list[Block]:
        """Blocks that follow one another in memory, and are freed one by one."""
        sizes = [aligned(max(size, 1)) for size in sizes]
        if not sizes:
            return []
        with self._settled():
            if (span := self._find_room(sum(sizes), persistent, owner)) is None:
                raise self._refusal(sum(sizes), owner, self._regions.last_refusal)
            addresses = accumulate(sizes, initial=span.address)
            return [
                self._claim(address, size, span.region)
                for address, size in zip(addresses, sizes, strict=False)
            ]

    def free(self, block: Block, keep: Sequence[tuple[int, int]] = ()) -> list[Block]:
        """`keep` lists parts, as ascending (offset, size), that stay in use as blocks of their own."""
        with self._settled():
            parts, position = [(offset, aligned(max(size, 1))) for offset, size in keep], 0
            for offset, size in parts:
                if offset % ALIGNMENT or not position <= offset <= block.size - size:
                    raise DeviceError(f"cannot keep {size} bytes at {offset} of a block of {block.size}")
                position = offset + size
            if (loan := weakref.ref(block)) not in self._live:
                raise DeviceError(f"the block at {block.address:#x} was freed already, or is not this pool's")
            return self._free(loan, parts)

    def leave_spare(self, block: Block) -> None:
        """Free a block in such a way that the next run can take it with no lock and no search."""
        self._spares.append(block)
        if self._closed:
            with deferred():
                self._tidy()

    def borrow(self, nbytes: int, owner: object) -> Block:
        """A spare, if the latest is large enough, and otherwise a new block in its place."""
        if (spare := self.take_spare()) is not None:
            if spare.size >= nbytes:
                return spare
            self.free(spare)
        return self.allocate(nbytes, owner)

    def take_spare(self) -> Block | None:
        try:
            return self._spares.pop()
        except IndexError:
            return None

    def trim(self) -> None:
        """Give idle memory back."""
        with self._settled():
            self._regions.trim()

    @deferred()
    def close(self) -> None:
        """Blocks that are still in use stay valid, and their regions go back as they are freed."""
        self._closed = True
        for loan in list(self._live):
            self._tidy_after(loan)
        self._tidy()

    def stats(self) -> MemoryStats:
        with self._settled():
            return self._stats()

    def reset_peaks(self) -> None:
        with self._settled():
            self._peak_used, self._peak_reserved = self.used, self._reserved()

    @contextmanager
    def _settled(self) -> Iterator[None]:
        """Holds the lock, having first freed whatever was left for later."""
        with deferred():
            try:
                with self._lock:
                    try:
                        self._settle()
                        yield
                    except StolonError:
                        raise
                    except BaseException:  # such as an allocator's
                        self._repair()
                        raise
            finally:
                self._tidy()

    def _settle(self) -> None:
        while spare := self.take_spare():
            self._free(weakref.ref(spare))
        while self._dropped:
            if (loan := self._dropped.popleft()) in self._live:
                self._free(loan)

    def _tidy_after(self, loan: weakref.ref[Block]) -> None:
        """A closed pool may never be called again, so a block that is dropped has to call it."""

        def tidy() -> None:
            self._dropped.append(loan)
            self._tidy()

        if block := loan():
            finalise(block, tidy, at_exit=False)
        else:
            tidy()

    def _tidy(self) -> None:
        """Trim a closed pool. Finalisers call this, so it never waits: the lock's holder does it next."""
        self._untidy = self._closed
        while self._untidy and self._lock.acquire(blocking=False):
            try:
                self._untidy = False
                self._settle()
                self._regions.trim()
            finally:
                self._lock.release()

    def _repair(self) -> None:
        """After a change that was cut short: whatever lies in no live block is free."""
        spans = list(self._live.values())
        self._regions.rebuild(spans)
        self.used = sum(span.size for span in spans)
        self._charged = sum(span.size for span in spans if span.region == ELSEWHERE)

    def _claim(self, address: int, size: int, region: int) -> Block:
        block = Block(int(address), size, region)  # NumPy's integers are no addresses to ctypes or to NumPy
        self._live[loan := weakref.ref(block, self._dropped.append)] = Span(size, address, region)
        if self._closed:
            self._tidy_after(loan)
        self.used += size
        self._peak_used = max(self._peak_used, self.used)
        self._peak_reserved = max(self._peak_reserved, self._reserved())
        self._on_change()
        return block

    def _free(self, loan: weakref.ref[Block], keep: Sequence[tuple[int, int]] = ()) -> list[Block]:
        span = self._live.pop(loan)
        self.used -= span.size
        if span.region == ELSEWHERE:
            self._charged -= span.size
        else:
            self._regions.give_back(span, keep)
        self._on_change()
        return [self._claim(span.address + offset, size, span.region) for offset, size in keep]

    def _find_room(self, nbytes: int, persistent: bool, owner: object) -> Span | None:
        if self._limit is None:
            return self._regions.take_best_fit(nbytes, persistent)
        if span := self._regions.take_idle(nbytes, persistent, paged(nbytes)):
            return span
        self._make_room(paged(nbytes), owner)
        return self._regions.take_new(nbytes, persistent, paged(nbytes))

    def _make_room(self, nbytes: int, owner: object) -> None:
        def is_short() -> bool:
            return self._limit is not None and self._reserved() + nbytes > self._limit

        while is_short():
            self._settle()
            self._regions.drop_idle()
            if is_short() and not self._reclaim():
                raise self._refusal(nbytes, owner)

    def _refusal(self, nbytes: int, owner: object, cause: str = "") -> MemoryLimitError:
        problem = f"out of memory: {nbytes:,} bytes are needed for {owner}, and the pool has {self._stats()}"
        return MemoryLimitError(
            f"{problem}: {cause}" if cause else problem, needed_bytes=self._reserved() + nbytes
        )

    def _reserved(self) -> int:
        return self._charged + self._regions.reserved

    def _stats(self) -> MemoryStats:
        reserved, released = self._reserved(), self._regions.released
        idle = reserved - self.used - released
        return MemoryStats(
            self.used, idle, released, reserved, self._peak_used, self._peak_reserved, len(self._live)
        )


def paged(nbytes: int) -> int:
    """What that many bytes count for under a limit."""
    return aligned(max(nbytes, 1), PAGE)
