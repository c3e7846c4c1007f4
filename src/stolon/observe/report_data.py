"""What a report shows."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple


class KernelTime(NamedTuple):
    """One node's kernel, with its time and work summed over its calls in one run."""

    node: str
    operator: str
    kernel: str
    calls: int
    seconds: float
    flops: int

    @property
    def family(self) -> str:
        return self.kernel.rpartition("_")[0]


class Buffer(NamedTuple):
    """A temporary, which `node` writes. It lives from the launch `first` to the launch `last`, inclusive."""

    node: str
    operator: str
    family: str  # of the kernel that writes it
    first: int
    last: int
    offset: int
    size: int


@dataclass(frozen=True)
class Arena:
    """One segment's memory plan."""

    nodes: list[str]  # each launch's
    buffers: list[Buffer]
    in_body: bool  # of a branch or a loop

    @property
    def height(self) -> int:
        return max((buffer.offset + buffer.size for buffer in self.buffers), default=0)

    @property
    def lower_bound(self) -> int:
        """The most bytes that are alive at once. No plan can be lower."""
        changes = [0] * (len(self.nodes) + 1)
        for buffer in self.buffers:
            changes[buffer.first] += buffer.size
            changes[buffer.last + 1] -= buffer.size
        return max(accumulate(changes))
