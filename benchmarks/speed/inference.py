"""Time Stolon, ONNX Runtime and OpenVINO on real models. A ratio above one means that Stolon is faster."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.checks import describe_setup
from benchmarks.models.cases import CASES, case_name
from benchmarks.speed import report
from benchmarks.speed.ceilings import Ceilings, measure_ceilings
from benchmarks.speed.measure import measure
from stolon.cli.timing.race import ROUNDS, parse_peers
from stolon.cli.timing.worker import LOADERS
from stolon.core.errors import InputError, StolonError


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=case_name, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--engines", default=",".join(LOADERS), help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    arguments = parser.parse_args()
    try:
        engines = parse_peers(arguments.engines)
    except InputError as error:
        parser.error(str(error))
    if "stolon" in arguments.engines:
        engines.insert(0, "stolon")
    if min(arguments.threads, arguments.rounds, len(engines)) < 1:
        parser.error("there must be at least one thread, one round and one engine")

    results, failures, probes = {}, {}, [measure_ceilings(arguments.threads)]
    for name in arguments.cases or CASES:
        print(f"timing {name}", file=sys.stderr)
        try:
            results[name] = measure(CASES[name], engines, arguments.threads, arguments.rounds)
        except StolonError as error:
            failures[name] = str(error)
        probes.append(measure_ceilings(arguments.threads))
    ceilings = Ceilings(*map(max, *probes))  # a shared machine shows its peak only now and then

    setup = {
        "setup": describe_setup(engines),
        "threads": arguments.threads,
        "rounds": arguments.rounds,
    }
    print("{setup}; threads: {threads}; rounds: {rounds}".format_map(setup))
    if results:
        print(f"\n{report.as_markdown(results, ceilings)}")
    for name, reason in failures.items():
        print(f"\nNot timed, and left out of the mean: {name}: {reason}")
    if arguments.json:
        figures = setup | report.as_json(results, ceilings) | {"failures": failures}
        arguments.json.write_text(json.dumps(figures, indent=2))
    return 1 if failures else 0
