"""The memory of one runtime on one device."""

import mmap
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import accumulate
from typing import Protocol

from stolon.core import forks
from stolon.core.errors import DeviceError, MemoryLimitError
from stolon.memory.allocators import HUGE_PAGE, Allocator, Pages
from stolon.memory.free_list import FreeList, Span
from stolon.memory.planner import ALIGNMENT, aligned


class Pending(Protocol):
    def query(self) -> bool: ...


@dataclass(frozen=True, eq=False, slots=True)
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


@dataclass
class _Region:
    size: int
    free: FreeList
    released: list[tuple[int, int]]  # ranges of addresses


class Pool:
    """Blocks are cut from regions by best fit. Persistent ones have regions of their own, so that what
    lives long cannot keep what comes and goes from merging.
    """

    def __init__(
        self, allocator: Allocator | None = None, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self._allocator, self._on_change = allocator or Pages(), on_change
        self._regions: dict[int, _Region] = {}
        self._common, self._persistent = FreeList(), FreeList()
        self._live: set[Block] = set()
        self.used = self._peak_used = self._peak_reserved = 0
        self._waiting: deque[tuple[Block, Pending | None]] = deque()
        self._closed = False
        self._spares: list[Block] = []
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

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
            free, total = self._persistent if persistent else self._common, sum(sizes)
            span = free.take(total) or self._grow(free, total, owner)
            region, end = self._regions[span.region], span.address + total
            first, last = span.address // mmap.PAGESIZE * mmap.PAGESIZE, aligned(end, mmap.PAGESIZE)
            cut = (part for a, b in region.released for part in ((a, min(b, first)), (max(a, last), b)))
            region.released = [(a, b) for a, b in cut if a < b]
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
            return self._free(block, parts)

    def free_after(self, block: Block, event: Pending | None = None) -> None:
        """Free a block once the work before `event` is done. A finaliser may call this at any time."""
        self._waiting.append((block, event))
        if self._closed and not self._lock.locked():
            self.trim()

    def leave_spare(self, block: Block) -> None:
        """Free a block in such a way that the next run can take it with no lock and no search."""
        self._spares.append(block)
        if self._closed:
            self.trim()

    def take_spare(self) -> Block | None:
        try:
            return self._spares.pop()
        except IndexError:
            return None

    def trim(self) -> None:
        """Give idle memory back: whole regions to the allocator, and other whole pages to the system."""
        with self._settled():
            self._drop_idle_regions()
            if not isinstance(self._allocator, Pages):
                return
            for region in self._regions.values():
                region.released = []
            for size, address, region_address in (*self._common, *self._persistent):
                first, last = (
                    aligned(address, mmap.PAGESIZE),
                    (address + size) // mmap.PAGESIZE * mmap.PAGESIZE,
                )
                if first < last:
                    self._allocator.release(region_address, first, last - first)
                    self._regions[region_address].released.append((first, last))

    def close(self) -> None:
        """Blocks that are still in use stay valid, and their regions go back as they are freed."""
        self._closed = True
        self.trim()

    def stats(self) -> MemoryStats:
        with self._settled():
            return self._stats()

    def reset_peaks(self) -> None:
        with self._settled():
            self._peak_used, self._peak_reserved = self.used, self._reserved()

    @contextmanager
    def _settled(self) -> Iterator[None]:
        """Holds the lock, having first freed whatever was left for later."""
        with self._lock:
            for _ in range(len(self._waiting)):
                block, event = self._waiting.popleft()
                if event is None or event.query():
                    self._free(block)
                else:
                    self._waiting.append((block, event))
            while spare := self.take_spare():
                self._free(spare)
            yield

    def _claim(self, address: int, size: int, region: int) -> Block:
        block = Block(address, size, region)
        self._live.add(block)
        self.used += size
        self._peak_used = max(self._peak_used, self.used)
        self._on_change()
        return block

    def _free(self, block: Block, keep: Sequence[tuple[int, int]] = ()) -> list[Block]:
        if block not in self._live:
            raise DeviceError(f"the block at {block.address:#x} was freed already, or is not this pool's")
        self._live.remove(block)
        self.used -= block.size
        position = 0
        for offset, size in (*keep, (block.size, 0)):
            if offset > position:
                self._regions[block.region].free.add(
                    Span(offset - position, block.address + position, block.region)
                )
            position = offset + size
        self._on_change()
        return [self._claim(block.address + offset, size, block.region) for offset, size in keep]

    def _grow(self, free: FreeList, nbytes: int, owner: object) -> Span:
        """An idle region that was too small goes first, so that growing shapes do not pile them up."""
        self._drop_idle_regions()
        is_roomy = free is self._common and isinstance(
            self._allocator, Pages
        )  # room to grow costs nothing there
        for size in dict.fromkeys([aligned(2 * nbytes, HUGE_PAGE) if is_roomy else nbytes, nbytes]):
            try:
                address = self._allocator.allocate(size, ALIGNMENT)
            except MemoryError:
                continue
            if not address:
                continue
            if address % ALIGNMENT:
                self._allocator.free(address)
                raise DeviceError(f"the allocator's address {address:#x} is not aligned to {ALIGNMENT} bytes")
            self._regions[address] = _Region(size, free, [])
            self._peak_reserved = max(self._peak_reserved, self._reserved())
            if size > nbytes:
                free.add(Span(size - nbytes, address + nbytes, address))
            return Span(nbytes, address, address)
        problem = f"out of memory: {owner} needs {nbytes:,} bytes, and the pool has {self._stats()}"
        raise MemoryLimitError(problem, needed_bytes=self._reserved() + nbytes)

    def _drop_idle_regions(self) -> None:
        for free in (self._common, self._persistent):
            for span in free:
                if span.size == self._regions[span.region].size:
                    free.remove(span)
                    del self._regions[span.region]
                    self._allocator.free(span.region)

    def _reserved(self) -> int:
        return sum(region.size for region in self._regions.values())

    def _stats(self) -> MemoryStats:
        reserved = self._reserved()
        released = sum(last - first for region in self._regions.values() for first, last in region.released)
        idle = reserved - self.used - released
        return MemoryStats(
            self.used, idle, released, reserved, self._peak_used, self._peak_reserved, len(self._live)
        )
