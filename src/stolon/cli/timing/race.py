"""Several engines on one job: whether they agree, and how their speeds compare.

A machine's speed drifts, so engines take short turns and are compared round by round.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import median
from typing import Any

import numpy as np

from stolon.cli.timing.engine import Engine, TimingJob, run_once, start
from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.system.extras import pip_install

ROUNDS = 6  # each of two or three engines goes first equally often
TURN_SECONDS = 0.2
PEER_INSTALLS = {"onnxruntime": ["stolon[bench]"], "openvino": ["--no-deps", "openvino"]}


@dataclass(frozen=True)
class Timing:
    rounds: Sequence[float]  # each round's median latency, in seconds
    peak_bytes: int

    @property
    def latency(self) -> float:
        return median(self.rounds)

    def as_json(self) -> dict[str, object]:
        return {
            "latency_ms": self.latency * 1e3,
            "rounds_ms": [seconds * 1e3 for seconds in self.rounds],
            "peak_bytes": self.peak_bytes,
        }


def parse_peers(text: str) -> list[str]:
    """Return the engines other than Stolon in a comma-separated list."""
    peers = [name for name in dict.fromkeys(text.replace(",", " ").split()) if name != "stolon"]
    for name in peers:
        if name not in PEER_INSTALLS:
            raise InputError(f"unknown engine {name!r}: the choices are {', '.join(PEER_INSTALLS)}")
        if find_spec(name) is None:
            raise InputError(f"{name} is not installed: run `{pip_install(*PEER_INSTALLS[name])}`")
    return peers


@contextmanager
def started(names: Sequence[str], job: TimingJob) -> Iterator[dict[str, Engine]]:
    if "stolon" in names:
        run_once("stolon", job)  # fills the cache, so that the compiler's memory is not counted
    with ExitStack() as stack:
        yield {name: stack.enter_context(start(name, job)) for name in names}


def rotated(names: Sequence[str], round_number: int) -> list[str]:
    first = round_number % len(names)
    return [*names[first:], *names[:first]]


def race(engines: Mapping[str, Engine], rounds: int) -> dict[str, Timing]:
    latencies: dict[str, list[float]] = {name: [] for name in engines}
    peaks = {}
    for number in range(rounds):
        for name in rotated(list(engines), number):
            latency, peaks[name] = engines[name].take_turn(TURN_SECONDS)
            latencies[name].append(latency)
    return {name: Timing(latencies[name], peaks[name]) for name in engines}


def speedup(ours: Timing, theirs: Timing) -> float:
    """The median of the rounds' ratios. Above one, ours is faster."""
    return median(their / our for our, their in zip(ours.rounds, theirs.rounds, strict=True))


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The worst relative L2 error of any output. It is infinite if shapes or non-finite values differ."""
    if len(actual) != len(expected):
        return math.inf
    return max(map(_output_error, actual, expected), default=0.0)


def _output_error(actual: Any, expected: Any) -> float:
    """An output may be a sequence, a map or an empty optional too."""
    if isinstance(actual, list) and isinstance(expected, list):
        return relative_error(actual, expected)
    if isinstance(actual, dict) and isinstance(expected, dict) and actual.keys() == expected.keys():
        return _tensor_error(np.array([actual[key] for key in expected]), np.array([*expected.values()]))
    return _tensor_error(np.asarray(actual), np.asarray(expected))


def _tensor_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "OSU" or actual.dtype.kind in "OSU":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    # Not np.linalg.norm: BLAS would leave threads spinning beside the first turn.
    distance = np.square(actual[finite] - expected[finite]).sum()
    return math.sqrt(distance / (np.square(expected[finite]).sum() or 1.0))
