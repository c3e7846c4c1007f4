"""Kill a training run at random moments, resume it each time, and compare it with an unbroken run."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx.parser

import stolon
from benchmarks.checks import exit_status
from stolon.train.checkpoints import TEMPORARY_PREFIX

MODEL = """<ir_version: 10, opset_import: ["" : 21]>
g (float[N,64] x) => (float[N,10] y) <float ratio = {0.3}, bool training = {1}> {
    a = MatMul(x, w1)  b = Relu(a)  c = Dropout(b, ratio, training)  y = Gemm(c, w2, bias) }"""
HIDDEN, BATCH, BATCHES = 2048, 16, 10
EVERY, ACCUMULATE, SINK_SIZE = 7, 3, 2  # out of step with each other and with the epochs
EPOCHS_PER_KILL = 4
MOST_STEPS_PER_LIFE = 20


class Outcome(NamedTuple):
    kills: int
    kills_in_a_save: int  # those that left a draft with bytes in it
    resumed_at: list[int]
    is_identical: bool


class Shuffled:
    """Another order in each epoch."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(1)
        self._x = self._rng.standard_normal((BATCHES * BATCH, 64), np.float32)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for rows in self._rng.permutation(len(self._x)).reshape(BATCHES, BATCH):
            yield {"x": self._x[rows], "target": self._x[rows, :10].argmax(1)}


class Announcer(stolon.Callback):
    """Prints the step. Far beyond where it was to be killed it waits, so that no run ends too soon."""

    def __init__(self, is_doomed: bool) -> None:
        self._is_doomed = is_doomed

    def on_start(self, trainer: stolon.Trainer) -> None:
        self._last = trainer.steps + MOST_STEPS_PER_LIFE + 2 * EVERY
        print(trainer.steps, flush=True)

    def on_steps(self, trainer: stolon.Trainer, losses: object) -> None:
        print(trainer.steps, flush=True)
        if self._is_doomed and trainer.steps >= self._last:
            sys.stdin.read()


def train(folder: Path, epochs: int, is_doomed: bool) -> None:
    model, rng = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name, shape in {"w1": (64, HIDDEN), "w2": (HIDDEN, 10), "bias": (10,)}.items():
        weight = rng.standard_normal(shape, np.float32) / 32
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    optimizer = stolon.AdamW(lr=lambda updates: 1e-3 * 0.99**updates)
    with stolon.Trainer(model, optimizer=optimizer, accumulate=ACCUMULATE, clip_norm=1, threads=1) as trainer:
        callbacks = [Announcer(is_doomed), stolon.Checkpoint(folder, every=EVERY)]
        trainer.fit(
            Shuffled(), epochs, sink_size=SINK_SIZE, resume=folder, callbacks=callbacks, progress=False
        )
        trainer.export(folder / "final.onnx")


def compare(root: Path, kills: int, seed: int = 0) -> Outcome:
    rng, broken, unbroken = random.Random(seed), root / "broken", root / "unbroken"

    def command(folder: Path, fate: str) -> list[str]:
        return [sys.executable, "-m", __name__, str(folder), str(EPOCHS_PER_KILL * (kills + 1)), fate]

    subprocess.run(command(unbroken, "spared"), check=True, stdout=subprocess.DEVNULL)
    resumed_at: list[int] = []
    killed = in_a_save = 0
    for life in range(kills):
        with subprocess.Popen(
            command(broken, "doomed"), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as run:
            try:
                assert run.stdout is not None
                steps = map(int, run.stdout)
                resumed_at.append(next(steps))
                moment = resumed_at[-1] + rng.randint(1, MOST_STEPS_PER_LIFE)
                next(step for step in steps if step >= moment)
                if life % 2:
                    time.sleep(rng.uniform(0, 0.005))
                else:
                    _stop_in_a_save(run.pid, broken)
            finally:
                run.kill()
        killed += run.returncode == -signal.SIGKILL
        in_a_save += _has_draft(broken)
    subprocess.run(command(broken, "spared"), check=True, stdout=subprocess.DEVNULL)
    is_identical = (broken / "final.onnx").read_bytes() == (unbroken / "final.onnx").read_bytes()
    return Outcome(killed, in_a_save, resumed_at, is_identical)


def _stop_in_a_save(pid: int, folder: Path) -> None:
    """Let the process go on in short bursts, and look while it stands still."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        os.kill(pid, signal.SIGSTOP)
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if _has_draft(folder):
            return
        os.kill(pid, signal.SIGCONT)
        time.sleep(1e-4)


def _has_draft(folder: Path) -> bool:
    return any(path.stat().st_size for path in folder.glob(f"{TEMPORARY_PREFIX}*/*"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", nargs="?", type=int, default=20, help="default: %(default)s")
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as root:
        outcome = compare(Path(root), kills, random.randrange(2**32))
    print(f"{outcome.kills} kills, {outcome.kills_in_a_save} of them in the middle of a save")
    print("started from steps", *outcome.resumed_at)
    print("the weights are", "bit-identical" if outcome.is_identical else "DIFFERENT")
    return exit_status([outcome.is_identical, outcome.kills == kills, outcome.kills_in_a_save > 0])


if __name__ == "__main__":  # one of the runs that `compare` starts
    train(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "doomed")
