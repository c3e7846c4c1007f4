"""What a pool holds."""

from dataclasses import astuple, dataclass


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
