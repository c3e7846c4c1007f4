"""A benchmark run's results, as Markdown and as JSON."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import geometric_mean

from benchmarks.speed.ceilings import Ceilings
from benchmarks.speed.floor import MEANING
from benchmarks.speed.measure import Result


def mean_speedups(results: Mapping[str, Result]) -> dict[str, float]:
    speedups = [result.speedups() for result in results.values()]
    return {peer: geometric_mean(each[peer] for each in speedups) for each in speedups[:1] for peer in each}


def as_json(results: Mapping[str, Result], ceilings: Ceilings) -> dict[str, object]:
    cases = {
        case: {
            "engines": {name: timing.as_json() for name, timing in result.timings.items()},
            "agreements": {name: asdict(agreement) for name, agreement in result.agreements.items()},
            "speedups": result.speedups(),
            "work": result.work._asdict(),
            "floor_ms": result.work.floor(ceilings) * 1e3,
        }
        for case, result in results.items()
    }
    return {"cases": cases, "geometric_mean": mean_speedups(results), "ceilings": ceilings._asdict()}


def as_markdown(results: Mapping[str, Result], ceilings: Ceilings) -> str:
    """Two tables: latency and speed-up, then peak memory and error."""
    speed, memory = [], []
    for case, result in results.items():
        timings = result.timings.items()
        latencies = {f"{name} ms": _significant(timing.latency * 1e3) for name, timing in timings}
        latencies["floor ms"] = _significant(result.work.floor(ceilings) * 1e3)
        peaks = {f"{name} peak MiB": f"{timing.peak_bytes / 2**20:.0f}" for name, timing in timings}
        errors = {
            f"{name} L2 error": f"{agreement.error:.1e}{'' if agreement.acceptable else ' (too far)'}"
            for name, agreement in result.agreements.items()
        }
        speed.append({"Case": case} | latencies | _ratios(result.speedups()))
        memory.append({"Case": case} | peaks | errors)
    if means := mean_speedups(results):
        speed.append({"Case": "geometric mean"} | _ratios(means))
    return f"{_table(speed)}\n\n{textwrap.fill(MEANING.format(ceilings), 110)}\n\n{_table(memory)}"


def _significant(number: float) -> str:
    return f"{number:.0f}" if number >= 99.95 else f"{number:#.3g}"


def _ratios(speedups: Mapping[str, float]) -> dict[str, str]:
    return {f"vs {peer}": f"{ratio:.2f}x" for peer, ratio in speedups.items()}


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    """The first row's keys are the headers. Cells are padded, so that the table reads in a terminal too."""
    columns = []
    for index, header in enumerate(rows[0]):
        cells = [row.get(header, "") for row in rows]
        width = max(map(len, [header, *cells]))
        rule, pad = (":".rjust(width, "-"), str.rjust) if index else ("-" * width, str.ljust)
        columns.append([pad(cell, width) for cell in (header, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
