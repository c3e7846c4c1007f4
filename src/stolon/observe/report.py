"""A model's memory plan and kernel times as one page. It has no script, and loads nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

from stolon.observe.report_arena import draw
from stolon.observe.report_data import Arena, KernelTime
from stolon.observe.report_markup import Markup, size_text, tag, time_text

COLOURS = 8  # the classes c0, c1 and on in the style sheet
SHOWN_KERNELS = 25  # the rest are folded away, and so are
SMALL_ARENA = 1 / 20  # arenas below this part of the largest

HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def page(
    title: str,
    setup: Mapping[str, Sequence[str]],
    weight_bytes: int,
    arenas: Sequence[Arena],
    kernels: Sequence[KernelTime],
) -> str:
    """`kernels` come ranked. A family of kernels has one colour throughout."""
    by_family: defaultdict[str, float] = defaultdict(float)
    for kernel in kernels:
        by_family[kernel.family] += kernel.seconds
    seconds = dict(Counter(by_family).most_common())
    colours = {family: f"c{rank}" for rank, family in zip(range(COLOURS), seconds, strict=False)}
    total = sum(seconds.values())
    figures = {
        "in kernels": time_text(total),
        "GFLOP/s overall": f"{_rate(sum(kernel.flops for kernel in kernels), total):,.1f}",
        "launches": f"{sum(kernel.calls for kernel in kernels):,}",
        "weights": size_text(weight_bytes),
        "largest arena": size_text(max((arena.height for arena in arenas), default=0)),
        "its lower bound": size_text(max((arena.lower_bound for arena in arenas), default=0)),
    }
    body = tag(
        "body",
        tag("h1", title),
        tag(
            "dl", *((tag("dt", term), tag("dd", ", ".join(items))) for term, items in setup.items() if items)
        ),
        tag(
            "div",
            (tag("div", tag("b", x), what, class_="card") for what, x in figures.items()),
            class_="figures",
        ),
        _memory(arenas, colours),
        _kernels(kernels, seconds, colours),
    )
    style = Markup(files("stolon.observe").joinpath("report.css").read_text())
    head = tag("head", HEAD, tag("title", f"{title} · Stolon"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _memory(arenas: Sequence[Arena], colours: Mapping[str, str]) -> Iterator[Markup]:
    yield tag("h2", "Memory plan")
    yield tag(
        "p",
        "Each rectangle is an intermediate tensor: its lifetime across, its place in the arena upwards, and "
        "in colour the kind of kernel that writes it. Point at one for its node and size. The lower bound is "
        "the most that is alive at once. Tensors that enter or leave a segment lie outside its arena.",
    )
    used = {buffer.family for arena in arenas for buffer in arena.buffers}
    keys = {family: colour for family, colour in colours.items() if family in used}
    keys |= {"other": ""} if used - set(colours) else {}
    yield tag("div", (tag("span", text, class_=f"key swatch {colour}") for text, colour in keys.items()))
    largest = max((arena.height for arena in arenas), default=0)
    for number, arena in enumerate(arenas, 1):
        name = tag("b", f"Segment {number}{', in a branch or loop' * arena.in_body}")
        launches = _count(len(arena.nodes), "launch", "launches")
        if not arena.buffers:
            yield tag(
                "details",
                tag("summary", name, tag("span", f"{launches}, no arena")),
                _span(arena),
                class_="card",
            )
            continue
        facts = (
            f"{launches}, {_count(len(arena.buffers), 'buffer', 'buffers')} in {size_text(arena.height)}, "
            f"{arena.height / arena.lower_bound:.2f} times the lower bound"
        )
        drawing = draw(arena, colours, 300 if arena.height == largest else 180)
        unfolded = {"open": ""} if arena.height >= SMALL_ARENA * largest else {}
        yield tag(
            "details",
            tag("summary", name, tag("span", facts)),
            drawing,
            _span(arena),
            class_="card",
            **unfolded,
        )


def _span(arena: Arena) -> Markup:
    return tag("p", f"From {arena.nodes[0]} to {arena.nodes[-1]}")


def _kernels(
    kernels: Sequence[KernelTime], seconds: Mapping[str, float], colours: Mapping[str, str]
) -> Iterator[Markup]:
    yield tag("h2", "Kernels by time")
    if not kernels:
        yield tag("p", "No kernel ran.")
        return
    yield tag(
        "p",
        "A kernel is named after one node, and includes the work that was fused into it. FLOP/s count "
        "products and windows as if computed directly, so a Winograd convolution can pass the peak.",
    )
    total, best = sum(seconds.values()), max(_rate(kernel.flops, kernel.seconds) for kernel in kernels)
    shares = [(family, colour, seconds[family] / total) for family, colour in colours.items()]
    if len(seconds) > len(colours):
        shares.append(("other", "", 1 - sum(share for *_, share in shares)))
    yield tag(
        "div",
        tag(
            "div",
            (tag("div", class_=colour, style=f"width:{x:.2%}") for _, colour, x in shares),
            class_="shares",
        ),
        (tag("span", f"{name} {x:.1%}", class_=f"key swatch {colour}") for name, colour, x in shares),
        class_="card",
    )

    def row(kernel: KernelTime) -> Markup:
        rate = _rate(kernel.flops, kernel.seconds)
        cells = (
            kernel.node + (f" ({kernel.calls} calls)" if kernel.calls > 1 else ""),
            kernel.operator,
            tag("span", kernel.kernel, class_="swatch"),
            time_text(kernel.seconds),
            f"{kernel.seconds / total:.1%}",
            _bar(kernel.seconds / kernels[0].seconds),
            *((f"{rate:,.1f}", _bar(rate / best)) if rate else ("", "")),
        )
        return tag("tr", (tag("td", cell) for cell in cells), class_=colours.get(kernel.family, ""))

    header = tag(
        "tr", (tag("th", x) for x in ("Node", "Operator", "Kernel", "Time", "Share", "", "GFLOP/s", ""))
    )
    tables = [tag("table", header, map(row, kernels[:SHOWN_KERNELS]))]
    if rest := kernels[SHOWN_KERNELS:]:
        summary = f"{len(rest):,} more, with {sum(kernel.seconds for kernel in rest) / total:.1%} of the time"
        tables.append(tag("details", tag("summary", summary), tag("table", map(row, rest))))
    yield tag("div", tables, class_="card")


def _bar(fraction: float) -> Markup:
    return tag("div", class_="bar", style=f"width:{fraction:.1%}")


def _rate(flops: int, seconds: float) -> float:
    return flops / seconds / 1e9 if flops else 0.0


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"
