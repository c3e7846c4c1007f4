"""Draw the speed-ups in the JSON of `python -m benchmarks inference --json` as a bar chart."""

import argparse
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import jinja2

from benchmarks.models.cases import GROUPS
from benchmarks.speed.measure import FASTER_PEER

NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
COLUMNS = (
    {"set-aside": "Set aside: never profiled or tuned for", "core": "Core cases"},
    {"wider": "Other families and exporters", "converted": "Converted to int8 and float16"},
)


class Panel(NamedTuple):
    heading: str
    bars: list[tuple[str, float]]  # the last is the mean

    @property
    def rows(self) -> int:
        return len(self.bars) + 2  # with the heading, and a gap below


def panels(headings: Mapping[str, str], speedups: Mapping[str, float]) -> Iterator[Panel]:
    for group, heading in headings.items():
        if ratios := {case: speedups[case] for case in GROUPS[group] if case in speedups}:
            ranked = sorted(ratios.items(), key=lambda bar: -bar[1])
            yield Panel(heading, [*ranked, ("geometric mean", geometric_mean(ratios.values()))])


def draw(speedups: Mapping[str, float], title: str, subtitle: str) -> str:
    columns = [list(panels(headings, speedups)) for headings in COLUMNS]
    longest = max(1.0, *speedups.values())
    source = Path(__file__).with_name("chart.svg.jinja").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(
        title=title,
        subtitle=subtitle,
        columns=columns,
        rows=max(sum(panel.rows for panel in column) for column in columns),
        longest=longest,
        ticks=range(1, int(longest) + 1, math.ceil(longest / 8)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("-o", "--output", type=Path, default="docs/speedup.svg", help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        results = json.loads(arguments.results.read_text())
        ratios = {case: figures["speedups"] for case, figures in results["cases"].items()}
        speedups = {case: each[FASTER_PEER] for case, each in ratios.items() if FASTER_PEER in each}
        if not speedups:
            parser.error(f"{arguments.results} does not compare Stolon with a peer")
        if hidden := [*results["failures"], *(case for case in ratios if case not in speedups)]:
            parser.error(f"the chart would hide the cases that failed: {', '.join(hidden)}")
        peers = [name for peer, name in NAMES.items() if any(peer in each for each in ratios.values())]
        machine = results["setup"].partition(", Python")[0]
        subtitle = (
            f"{machine}; threads: {results['threads']}; precision: {results['precision']}; higher is better"
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read a benchmark's results from {arguments.results}: {error!r}")
    title = f"Speed-up over {'the faster of ' * (len(peers) > 1)}{' and '.join(peers)}"
    arguments.output.write_text(f"{draw(speedups, title, subtitle)}\n", "utf-8")
    print(f"wrote {arguments.output}")
