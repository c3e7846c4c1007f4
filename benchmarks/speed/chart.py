"""Draw the speed-ups in the JSON of `python -m benchmarks inference --json` as a bar chart."""

import argparse
import json
import math
from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean

import jinja2

NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def draw(speedups: Mapping[str, float], title: str, subtitle: str) -> str:
    ranked = sorted(speedups.items(), key=lambda row: -row[1])
    longest = max(1.0, *speedups.values())
    step = 0.5 if longest < 4 else math.ceil(longest / 8)
    source = Path(__file__).with_name("chart.svg.jinja").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(
        title=title,
        subtitle=subtitle,
        rows=[*ranked, ("geometric mean", geometric_mean(speedups.values()))],
        longest=longest,
        ticks=sorted({1, *(index * step for index in range(int(longest / step) + 1))}),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
