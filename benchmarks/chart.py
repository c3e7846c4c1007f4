"""Draw the speed-ups in the JSON of `python -m benchmarks --json` as a bar chart."""

import argparse
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import geometric_mean

from stolon.observe.report_markup import Markup, tag

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 720, 150, 52, 62, 30
ROW, BAR = 24, 16
# An image cannot see the page behind it, so each colour has to stand out on both white and black.
INK, FASTER, SLOWER, MEAN = "#737d89", "#2f7fe0", "#c8641e", "#1f9061"
NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def draw(speedups: Mapping[str, float], title: str, subtitle: str) -> str:
    ranked = sorted(speedups.items(), key=lambda row: -row[1])
    rows = [(case, ratio, FASTER if ratio >= 1 else SLOWER) for case, ratio in ranked]
    rows.append(("geometric mean", geometric_mean(speedups.values()), MEAN))
    longest = max(1.0, *speedups.values())
    scale, bottom = (WIDTH - LEFT - RIGHT) / longest, TOP + len(rows) * ROW + ROW // 2

    def axis() -> Iterator[Markup]:
        step = 0.5 if longest < 4 else math.ceil(longest / 8)
        for ratio in sorted({1, *(index * step for index in range(int(longest / step) + 1))}):
            x, label = (
                LEFT + ratio * scale,
                "1\N{MULTIPLICATION SIGN}, as fast" if ratio == 1 else _times(ratio, "g"),
            )
            yield tag("line", x1=x, x2=x, y1=TOP - 4, y2=bottom, stroke=INK, opacity=0.2)
            yield tag("text", label, x=x, y=bottom + 17, text_anchor="middle", font_size=12)

    def bars() -> Iterator[Markup]:
        for index, (case, ratio, colour) in enumerate(rows):
            y, weight = (
                TOP + index * ROW + (colour == MEAN) * ROW // 2,
                "bold" if colour == MEAN else "normal",
            )
            yield tag("text", case, x=LEFT - 10, y=y + BAR - 4, text_anchor="end", font_weight=weight)
            yield tag("rect", x=LEFT, y=y, width=ratio * scale, height=BAR, rx=2, fill=colour)
            x = LEFT + max(ratio, 1) * scale + 6  # clear of the line of equal speed
            yield tag("text", _times(ratio, ".2f"), x=x, y=y + BAR - 4, fill=colour, font_weight="bold")

    par = LEFT + scale
    return tag(
        "svg",
        tag("title", title),
        tag("text", title, x=8, y=20, font_size=16, font_weight="bold"),
        tag("text", subtitle, x=8, y=40, font_size=12),
        axis(),
        bars(),
        tag(
            "line",
            x1=par,
            x2=par,
            y1=TOP - 4,
            y2=bottom,
            stroke="#a8b1bb",
            stroke_width=1.5,
            stroke_dasharray="4 3",
        ),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {WIDTH} {bottom + BOTTOM}",
        width=WIDTH,
        role="img",
        font_family="system-ui, Helvetica, Arial, sans-serif",
        font_size=13,
        fill=INK,
    )


def _times(ratio: float, form: str) -> str:
    return f"{ratio:{form}}\N{MULTIPLICATION SIGN}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("-o", "--output", type=Path, default="docs/speedup.svg", help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        results = json.loads(arguments.results.read_text())
        peers = [name for name in NAMES if name in results["geometric_mean"]]
        if results["failures"]:
            parser.error(f"the chart would hide the cases that failed: {', '.join(results['failures'])}")
        if not peers:
            parser.error(f"{arguments.results} does not compare Stolon with another engine")
        rival = "faster peer" if len(peers) > 1 else peers[0]
        speedups = {case: figures["speedups"][rival] for case, figures in results["cases"].items()}
        subtitle = (
            f"{results['setup'].partition(', Python')[0]}; threads: {results['threads']}; higher is better"
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read a benchmark's results from {arguments.results}: {error!r}")
    title = (
        f"Speed-up over {'the faster of ' * (len(peers) > 1)}{' and '.join(NAMES[peer] for peer in peers)}"
    )
    arguments.output.write_text(f"{draw(speedups, title, subtitle)}\n", "utf-8")
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
