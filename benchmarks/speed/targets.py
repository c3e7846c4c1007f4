"""The speed-ups that `python -m benchmarks inference` must reach."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import geometric_mean

from benchmarks.checks import check
from benchmarks.models.cases import CASES, CONVERTED, SET_ASIDE
from benchmarks.speed.measure import BASELINE, FASTER_PEER, Contest, Result
from stolon.cli.timing.race import PEER_INSTALLS

LEAST_SPEEDUP, LEAST_CONVERTED_SPEEDUP, LEAST_SET_ASIDE_MEAN = 1.1, 1.4, 1.45
LEAST_BASELINE_SPEEDUP, LEAST_BASELINE_MEAN = 1.0, 1.1
LEAST_BFLOAT16_SPEEDUP, LEAST_BFLOAT16_WINS = 1.15, 6


def check_targets(chosen: Sequence[str], results: Mapping[str, Result], contest: Contest) -> Iterator[bool]:
    """Checks each target that the chosen cases and engines can decide. A case with no figure misses it."""
    if "stolon" not in contest.engines:
        return
    if contest.precision == "bf16":
        if "openvino" in contest.engines and len(chosen) >= LEAST_BFLOAT16_WINS:
            yield _check_bfloat16(results)
        return
    if PEER_INSTALLS.keys() & contest.engines:
        race = _Race(FASTER_PEER, chosen, results)
        yield from race.mean("set-aside", SET_ASIDE, LEAST_SET_ASIDE_MEAN)
        yield from race.each("all", chosen, LEAST_SPEEDUP)
        yield from race.each("converted", CONVERTED, LEAST_CONVERTED_SPEEDUP)
    if contest.baseline:
        race = _Race(BASELINE, chosen, results)
        yield from race.mean("core", CASES, LEAST_BASELINE_MEAN)
        yield from race.each("core", CASES, LEAST_BASELINE_SPEEDUP)


class _Race:
    def __init__(self, rival: str, chosen: Sequence[str], results: Mapping[str, Result]) -> None:
        self.rival, self.chosen = rival, chosen
        speedups = {case: result.speedups() for case, result in results.items()}
        self.speedups = {case: each[rival] for case, each in speedups.items() if rival in each}

    def mean(self, group: str, cases: Collection[str], least: float) -> Iterator[bool]:
        if not set(cases) <= set(self.chosen):
            return
        if untimed := [case for case in cases if case not in self.speedups]:
            yield check(False, f"{group} cases vs {self.rival}: no mean without {', '.join(untimed)}")
        else:
            mean = geometric_mean(self.speedups[case] for case in cases)
            yield check(mean >= least, f"{group} cases vs {self.rival}: geometric mean {mean:.3f}x ({least})")

    def each(self, group: str, cases: Collection[str], least: float) -> Iterator[bool]:
        ranked = sorted((self.speedups.get(case, 0.0), case) for case in cases if case in self.chosen)
        if ranked:
            misses = [(ratio, case) for ratio, case in ranked if ratio < least]
            lowest = [
                f"{case} {ratio:.3f}x" if ratio else f"{case} not timed"
                for ratio, case in misses or ranked[:1]
            ]
            yield check(not misses, f"{group} cases vs {self.rival}: lowest {', '.join(lowest)} ({least})")


def _check_bfloat16(results: Mapping[str, Result]) -> bool:
    wins = [
        case
        for case, result in results.items()
        if result.speedups().get("openvino", 0.0) >= LEAST_BFLOAT16_SPEEDUP
        and result.agreements["stolon"].error <= result.agreements["openvino"].error
    ]
    finding = (
        f"{LEAST_BFLOAT16_SPEEDUP}x vs openvino with no larger error: {len(wins)} of {len(results)} cases"
    )
    return check(
        len(wins) >= LEAST_BFLOAT16_WINS, f"{finding} ({LEAST_BFLOAT16_WINS}): {', '.join(wins) or 'none'}"
    )
