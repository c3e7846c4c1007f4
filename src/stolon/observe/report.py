"""A model's memory plan and kernel times, and the page that shows them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

COLOURS = 8  # the classes c0, c1 and on in the style sheet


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

    @property
    def gigaflops(self) -> float:
        return self.flops / self.seconds / 1e9 if self.flops else 0.0


class PlacedBuffer(NamedTuple):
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
    buffers: list[PlacedBuffer]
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


def page(
    title: str,
    setup: Mapping[str, Sequence[str]],
    weight_bytes: int,
    arenas: Sequence[Arena],
    kernels: Sequence[KernelTime],
) -> str:
    """`kernels` come ranked. A family of kernels has one colour throughout."""
    import jinja2  # slow to import, and only this needs it

    by_family: defaultdict[str, float] = defaultdict(float)
    for kernel in kernels:
        by_family[kernel.family] += kernel.seconds
    seconds = dict(Counter(by_family).most_common())
    colours = {family: f"c{rank}" for rank, family in zip(range(COLOURS), seconds, strict=False)}
    loader = jinja2.PackageLoader("stolon.observe", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.finalize = lambda x: round(x, 2) if isinstance(x, float) else x
    templates.filters |= {"size": _size, "time": _time, "percent": "{:.1%}".format, "round_step": _round_step}
    measured = {"weight_bytes": weight_bytes, "arenas": arenas, "kernels": kernels, "seconds": seconds}
    return templates.get_template("report.html").render(measured, title=title, setup=setup, colours=colours)


def _size(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.{3 if size < 999 * scale else 4}g} {unit}"
    return f"{size:.0f} B"


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def _round_step(least: float) -> int:
    """The first of 1, 2, 5, 10, 20 and so on that is at least `least`."""
    power: int = 10 ** max(0, math.floor(math.log10(least)))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
