"""Where a pool gets its regions."""

from typing import Protocol


class Allocator(Protocol):
    def allocate(self, nbytes: int, alignment: int, /) -> int:
        """The address of that many bytes. Raising `MemoryError` or returning 0 refuses them."""

    def free(self, address: int, /) -> None: ...
