"""A benchmark run's results, as Markdown and as JSON."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import geometric_mean

from benchmarks.models.cases import GROUPS
from benchmarks.speed.ceilings import Ceilings
from benchmarks.speed.floor import MEANING
from benchmarks.speed.measure import Result


def by_group(results: Mapping[str, Result]) -> dict[str, dict[str, Result]]:
    groups = {group: {x: results[x] for x in cases if x in results} for group, cases in GROUPS.items()}
    return {group: members for group, members in groups.items() if members}


def mean_speedups(results: Mapping[str, Result]) -> dict[str, float]:
    """Against each engine that ran all the cases."""
    speedups = [result.speedups() for result in results.values()]
    rivals = [rival for rival in speedups[0] if all(rival in each for each in speedups)]
    return {rival: geometric_mean(each[rival] for each in speedups) for rival in rivals}


def as_json(results: Mapping[str, Result], ceilings: Ceilings) -> dict[str, object]:
    cases = {
        case: {
            "engines": {name: timing.as_json() for name, timing in result.timings.items()},
            "agreements": {name: asdict(agreement) for name, agreement in result.agreements.items()},
            "speedups": result.speedups(),
            "absent": result.absent,
            "work": result.work._asdict(),
            "floor_ms": result.work.floor(ceilings) * 1e3,
        }
        for case, result in results.items()
    }
    means = {group: mean_speedups(members) for group, members in by_group(results).items()}
    return {"cases": cases, "geometric_means": means, "ceilings": ceilings._asdict()}


def as_markdown(results: Mapping[str, Result], ceilings: Ceilings) -> str:
    """Two tables: latency and speed-up, then peak memory and error. Then why engines were absent."""
    speed, memory, absences = [], [], []
    for group, members in by_group(results).items():
        for case, result in members.items():
            timings = result.timings.items()
            latencies = {f"{name} ms": _significant(timing.latency * 1e3) for name, timing in timings}
            latencies |= {f"{name} ms": "absent" for name in result.absent}
            latencies["floor ms"] = _significant(result.work.floor(ceilings) * 1e3)
            peaks = {f"{name} peak MiB": f"{timing.peak_bytes / 2**20:.0f}" for name, timing in timings}
            errors = {
                f"{name} L2 error": f"{agreement.error:.1e}{'' if agreement.acceptable else ' (too far)'}"
                for name, agreement in result.agreements.items()
            }
            speed.append({"Case": case} | latencies | _ratios(result.speedups()))
            memory.append({"Case": case} | peaks | errors)
            absences += [f"Absent from {case}: {name}: {reason}" for name, reason in result.absent.items()]
        if means := mean_speedups(members):
            speed.append({"Case": f"**{group}: geometric mean**"} | _ratios(means))
    return "\n\n".join(
        [_table(speed), textwrap.fill(MEANING.format(ceilings), 110), _table(memory), *absences]
    )


def _significant(number: float) -> str:
    return f"{number:.0f}" if number >= 99.95 else f"{number:#.3g}"


def _ratios(speedups: Mapping[str, float]) -> dict[str, str]:
    return {f"vs {peer}": f"{ratio:.2f}x" for peer, ratio in speedups.items()}


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    """The rows' keys are the headers. Cells are padded, so that the table reads in a terminal too."""
    columns = []
    headers = dict.fromkeys(header for row in (max(rows, key=len), *rows) for header in row)
    for index, header in enumerate(headers):
        cells = [row.get(header, "") for row in rows]
        width = max(map(len, [header, *cells]))
        rule, pad = (":".rjust(width, "-"), str.rjust) if index else ("-" * width, str.ljust)
        columns.append([pad(cell, width) for cell in (header, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
