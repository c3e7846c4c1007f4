"""Draws an arena: launches run from left to right, and offsets from the bottom up."""

import math
from collections.abc import Iterator, Mapping

from stolon.observe.report_data import Arena
from stolon.observe.report_markup import Markup, size_text, tag

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 1040, 64, 8, 30, 40
HEADROOM = 1.08  # for the lower bound's label
THINNEST = 1.5  # a buffer stays large enough to see and to point at


def draw(arena: Arena, colours: Mapping[str, str], height: int) -> Markup:
    """`colours` gives the class of each family of kernels that has one."""
    launches, floor = len(arena.nodes), TOP + height
    step, scale = (WIDTH - LEFT - RIGHT) / launches, height / (HEADROOM * arena.height)

    def axes() -> Iterator[Markup]:
        for offset in range(
            0, arena.height + 1, 1 << max(0, math.ceil(math.log2(arena.height * 36 / height)))
        ):
            y = floor - offset * scale
            yield tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y, y2=y, class_="grid")
            yield tag("text", size_text(offset), x=LEFT - 8, y=y + 4, text_anchor="end")
        for launch in range(0, launches, _round_step(launches / 14)):
            yield tag("text", str(launch), x=LEFT + (launch + 0.5) * step, y=floor + 16, text_anchor="middle")
        yield tag("text", "kernel launch", x=(LEFT + WIDTH) / 2, y=floor + 34, text_anchor="middle")

    def buffers() -> Iterator[Markup]:
        for node, operator, family, first, last, offset, size in sorted(arena.buffers, key=lambda x: -x.size):
            label = f"{size_text(size)} · {node} ({operator}) · launches {first} to {last}"
            thickness = max(size * scale, THINNEST)
            box = tag(
                "rect",
                tag("title", label),
                x=LEFT + first * step,
                y=floor - offset * scale - thickness,
                width=(last + 1 - first) * step,
                height=thickness,
                stroke_width=min(step / 5, thickness / 5, 1.0),
            )
            yield tag("g", box, tag("text", label, x=LEFT, y=18), class_=f"buffer {colours.get(family, '')}")

    y = floor - arena.lower_bound * scale
    bound = tag(
        "g",
        tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y, y2=y),
        tag(
            "text", f"lower bound {size_text(arena.lower_bound)}", x=WIDTH - RIGHT, y=y - 6, text_anchor="end"
        ),
        class_="bound",
    )
    return tag("svg", axes(), buffers(), bound, viewBox=f"0 0 {WIDTH} {floor + BOTTOM}", role="img")


def _round_step(least: float) -> int:
    """The first of 1, 2, 5, 10, 20 and so on that is at least `least`."""
    power: int = 10 ** max(0, math.floor(math.log10(least)))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
