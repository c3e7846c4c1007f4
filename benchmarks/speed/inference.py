"""Time Stolon, ONNX Runtime and OpenVINO on real models. A ratio above one means that Stolon is faster.

Exits with 1 if a case fails or a target is missed.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.checks import add_rounds, describe_setup, exit_status, positive, source_folder
from benchmarks.models.cases import ALL_CASES, GROUPS
from benchmarks.speed import report
from benchmarks.speed.ceilings import Ceilings, measure_ceilings
from benchmarks.speed.measure import Contest, measure
from benchmarks.speed.targets import check_targets
from stolon.cli.timing.race import ROUNDS, parse_peers
from stolon.cli.timing.worker import LOADERS
from stolon.core.errors import InputError, StolonError

CHOICES = "; ".join(f"{group} ({', '.join(cases)})" for group, cases in GROUPS.items())


def cases_named(text: str) -> list[str]:
    if text not in GROUPS | ALL_CASES:
        raise argparse.ArgumentTypeError(f"unknown group or case {text!r}: the choices are {CHOICES}")
    return list(GROUPS.get(text, [text]))


def engines_named(text: str) -> list[str]:
    try:
        engines = ["stolon"] * ("stolon" in text) + parse_peers(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if not engines:
        raise argparse.ArgumentTypeError("there must be at least one engine")
    return engines


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", type=cases_named, metavar="GROUP|CASE", help=f"default: {CHOICES}"
    )
    parser.add_argument(
        "--engines", type=engines_named, default=",".join(LOADERS), help="default: %(default)s"
    )
    parser.add_argument(
        "--baseline", type=source_folder, metavar="SRC", help="also race the Stolon in this folder"
    )
    parser.add_argument(
        "--precision",
        choices=("exact", "bf16"),
        default="exact",
        help="exact, the default, holds OpenVINO to float32; bf16 leaves it at its own default",
    )
    parser.add_argument("--threads", type=positive, default=2, help="default: %(default)s")
    add_rounds(parser, ROUNDS)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    chosen = [name for name in ALL_CASES if any(name in each for each in arguments.cases or [ALL_CASES])]
    contest = Contest(
        arguments.engines, arguments.threads, arguments.rounds, arguments.precision, arguments.baseline
    )

    results, failures, probes = {}, {}, [measure_ceilings(contest.threads)]
    for name in chosen:
        print(f"timing {name}", file=sys.stderr)
        try:
            results[name] = measure(ALL_CASES[name], contest)
        except StolonError as error:
            failures[name] = str(error)
        probes.append(measure_ceilings(contest.threads))
    ceilings = Ceilings(*map(max, *probes))  # a shared machine shows its peak only now and then

    setup = {
        "setup": describe_setup(contest.engines),
        "threads": contest.threads,
        "rounds": contest.rounds,
        "precision": contest.precision,
    }
    print("{setup}; threads: {threads}; rounds: {rounds}; precision: {precision}".format_map(setup))
    if results:
        print(f"\n{report.as_markdown(results, ceilings)}")
    for name, reason in failures.items():
        print(f"\nNot timed, and left out of the mean: {name}: {reason}")
    if arguments.json:
        figures = setup | report.as_json(results, ceilings) | {"failures": failures}
        arguments.json.write_text(json.dumps(figures, indent=2))
    print()
    return exit_status([not failures, *check_targets(chosen, results, contest)])
