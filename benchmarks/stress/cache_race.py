"""Race eight processes on one cold cache, and kill some of them at seeded lines of the cache's code."""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection
from multiprocessing.synchronize import Barrier
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import onnx

import stolon
import stolon.cache
from benchmarks.checks import check, exit_status
from benchmarks.stress.mixed_runs import TABLE, from_text
from stolon.cache.entry import packs_needed
from stolon.system import file_access, file_io

RACERS, MOST_KILLED = 8, 6
HANG_SECONDS = 120
CACHE_CODE = str(Path(stolon.cache.__file__).parent), file_access.__file__, file_io.__file__

# It stores weights, a loop's body, and a variant for each axis, which borrows the weights.
MODEL = """g (int64[N] i, int64 n, int64[1] axis) => (float[?,?] y) {
    rows = Gather(table, i)
    last = Loop(n, "", rows) <body = b (int64 turn, bool c, float[N,64] s) => (bool d, float[N,64] t) {
        d = Identity(c)  t = Neg(s) }>
    y = ReduceSum(last, axis) }"""


class Moment(NamedTuple):
    """Just before a process runs a line for that many times."""

    file: str
    line: int
    visit: int


class Race:
    """Racers are forks of this process, so that they spend their time on the cache and not on imports."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._model = folder, folder / "model.onnx"
        onnx.save(from_text(MODEL, table=TABLE), self._model)
        time.sleep(0.1)  # the digest of a file that has only just changed is not remembered
        self.moments: list[Moment] = []
        self.killed: list[Moment] = []
        alone = _use_cache(folder / "alone")
        _watched(self._run_model, self.moments.append)
        self._alone = alone.info()

    def run(self, seed: int) -> list[str]:
        """One round, and what went wrong in it."""
        dice = random.Random(seed)
        lines = dice.sample(sorted({moment[:2] for moment in self.moments}), MOST_KILLED)
        fatal = [dice.choice([x for x in self.moments if x[:2] == line]) for line in lines]
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            graves = Path(name)
            cache = _use_cache(graves / "cache")
            endings = self._start(RACERS, fatal, graves)
            killed = [moment for moment in fatal if _grave(graves, moment).exists()]
            self.killed += killed
            stored = sorted(cache.folder.glob("*-entry"))
            findings = {
                f"the racers ended with {dict(endings)}": (
                    endings != Counter({0: RACERS - len(killed), -signal.SIGKILL: len(killed)})
                ),
                "a program was stored twice": cache.info().entries > self._alone.entries,
                "the weights were stored twice": cache.info().bytes >= self._alone.bytes + TABLE.nbytes,
                "a later process failed": self._start(1, (), graves) != {0: 1},
                "a later process compiled": sorted(cache.folder.glob("*-entry")) != stored,
                f"a later store left {(debris := _debris_after_a_store(cache))}": bool(debris),
            }
        return [f"seed {seed}, killed at {killed}: {text}" for text, found in findings.items() if found]

    def _start(self, count: int, fatal: Collection[Moment], graves: Path) -> Counter[int | None]:
        """Count the exit codes. That of a process that hangs is None."""
        context = multiprocessing.get_context("fork")
        arguments = context.Barrier(count), fatal, graves
        racers = [context.Process(target=self._race, args=arguments) for _ in range(count)]
        for racer in racers:
            racer.start()
        deadline, endings = time.monotonic() + HANG_SECONDS, Counter[int | None]()
        for racer in racers:
            racer.join(max(deadline - time.monotonic(), 0))
            endings[racer.exitcode] += 1
        for racer in racers:
            racer.kill()
            racer.join()
        return endings

    def _race(self, start: Barrier, fatal: Collection[Moment], graves: Path) -> None:
        def die_if_first(moment: Moment) -> None:
            if moment in fatal:
                try:
                    _grave(graves, moment).mkdir()
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

        start.wait()
        _watched(self._run_model, die_if_first)

    def _run_model(self) -> None:
        indices = np.arange(5, 60)
        with stolon.load(self._model, threads=1) as model:
            for axis in (0, 1):
                result = model.run({"i": indices, "n": 3, "axis": np.array([axis])})["y"]
                np.testing.assert_array_equal(result, -TABLE[indices].sum(axis, keepdims=True))


def _watched(work: Callable[[], None], at_moment: Callable[[Moment], None]) -> None:
    visits = Counter[tuple[str, int]]()

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            visits[line := (frame.f_code.co_filename.rpartition("/")[2], frame.f_lineno)] += 1
            at_moment(Moment(*line, visits[line]))
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(CACHE_CODE) else None)
    try:
        work()
    finally:
        sys.settrace(None)


def _use_cache(folder: Path) -> stolon.cache.Cache:
    os.environ["STOLON_CACHE_DIR"] = str(folder)
    return stolon.cache.Cache()


def _grave(graves: Path, moment: Moment) -> Path:
    return graves / "-".join(map(str, moment))


def _debris_after_a_store(cache: stolon.cache.Cache) -> list[str]:
    with cache.writer("0") as writer:
        writer.commit(b"")
    needed = {pack for entry in cache.folder.glob("*-entry") for pack in packs_needed(entry)}
    others = (path for path in cache.folder.iterdir() if not path.name.endswith(("-entry", "-digest")))
    return [path.name for path in others if path.stem not in needed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        race = Race(Path(folder))
        seeds = range(arguments.seed, arguments.seed + arguments.rounds)
        faults = [fault for seed in seeds for fault in race.run(seed)]
    hit, lines = ({moment[:2] for moment in moments} for moments in (race.killed, race.moments))
    files = Counter(moment.file for moment in race.killed).most_common()
    print(*faults, f"Killed in {', '.join(f'{file} ({count})' for file, count in files)}", sep="\n")
    passed = [
        check(
            bool(race.killed), f"{len(race.killed)} processes are killed, at {len(hit)} of {len(lines)} lines"
        ),
        check(not faults, f"{arguments.rounds} races of {RACERS} have {len(faults)} faults (none)"),
    ]
    return exit_status(passed)
