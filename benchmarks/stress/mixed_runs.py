"""Mixed runs from several threads, with failures and cancellations among them."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

import numpy as np
import onnx.parser

import stolon

HANG_SECONDS = 30
FOREVER = 2**62
TABLE = np.random.default_rng(0).integers(-4, 5, (64, 64)).astype(np.float32)  # so that products are exact

LOOKUP = "g (int64[N] i) => (float[N,64] y) { rows = Gather(table, i)  y = MatMul(rows, table) }"
BRANCHED = """g (int64[N] i, int64 n) => (float[N,64] y, int64[1,K] where) {
    rows = Gather(table, i)
    y = Loop(n, "", rows) <body = b (int64 turn, bool c, float[N,64] s) => (bool d, float[N,64] t) {
        d = Identity(c)  t = Neg(s) }>
    where = NonZero(i) }"""


def from_text(text: str, **weights: Any) -> onnx.ModelProto:
    opsets = '"" : 21, "ai.onnx.ml" : 3, "com.microsoft" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    return model


class Stress:
    def __init__(self, runtime: stolon.Runtime) -> None:
        self.lookup = runtime.load(from_text(LOOKUP, table=TABLE))
        self.branched = runtime.load(from_text(BRANCHED, table=TABLE))
        self.streams = [stolon.device().stream(priority) for priority in (0, 0, 1)]
        self.products = TABLE @ TABLE

    def run(self, runs: int, threads: int, seed: int) -> Counter[str]:
        """Counts the runs that were "right" and "wrong", and the threads that "hung"."""
        tallies: list[Counter[str]] = [Counter() for _ in range(threads)]
        workers = [
            threading.Thread(target=self._work, args=(runs // threads, f"{seed}/{i}", tally), daemon=True)
            for i, tally in enumerate(tallies)
        ]
        for worker in workers:
            worker.start()
        for worker, tally in zip(workers, tallies, strict=True):
            seen = -1
            while worker.is_alive() and seen != (seen := tally["right"] + tally["wrong"]):
                worker.join(HANG_SECONDS)
            tally["hung"] += worker.is_alive()
        total = sum(tallies, Counter[str]())
        if not total["hung"]:
            stolon.device().synchronize()
        return total

    def _work(self, runs: int, seed: str, tally: Counter[str]) -> None:
        dice = random.Random(seed)
        kinds: list[Callable[[Any, random.Random], bool]] = [
            *[self._plain, self._scheduled, self._submitted] * 3,
            *[self._in_place, self._on_device, self._mapped],
            *[self._failing, self._cancelled, self._cancelled_endless, self._timed_out],
        ]
        for _ in range(runs):
            indices, kind = np.array(dice.choices(range(64), k=dice.randint(1, 200))), dice.choice(kinds)
            try:
                tally["right" if kind(indices, dice) else "wrong"] += 1
            except Exception as error:
                tally.update(["wrong", f"{kind.__name__}: {error!r}"])

    def _is_right(self, result: Any, indices: Any) -> bool:
        return np.array_equal(result, self.products[indices])

    def _plain(self, indices: Any, dice: random.Random) -> bool:
        return self._is_right(self.lookup.run({"i": indices})["y"], indices)

    def _scheduled(self, indices: Any, dice: random.Random) -> bool:
        y, where = self.branched.run({"i": indices, "n": (turns := dice.randint(0, 3))}).values()
        return np.array_equal(y, TABLE[indices] * (-1) ** turns) and np.array_equal(where, indices.nonzero())

    def _submitted(self, indices: Any, dice: random.Random) -> bool:
        future = self.lookup.submit({"i": indices}, dice.choice(self.streams))
        return self._is_right(future.result()["y"], indices)

    def _in_place(self, indices: Any, dice: random.Random) -> bool:
        fed = stolon.tensor(indices).to("cpu", blocking=False)
        out = stolon.tensor(np.zeros((len(indices), 64), np.float32))
        self.lookup.submit({"i": fed}, dice.choice(self.streams), out={"y": out})
        return self._is_right(out.numpy(), indices)

    def _on_device(self, indices: Any, dice: random.Random) -> bool:
        return self._is_right(self.lookup.run({"i": indices}, on_device=True)["y"], indices)

    def _mapped(self, indices: Any, dice: random.Random) -> bool:
        results = self.lookup.map({"i": indices[start:]} for start in range(9))
        return all(self._is_right(next(results)["y"], indices[start:]) for start in range(2))

    def _failing(self, indices: Any, dice: random.Random) -> bool:
        indices[dice.randrange(len(indices))] = 64
        error = self.branched.submit({"i": indices, "n": 1}, dice.choice(self.streams)).exception()
        return isinstance(error, stolon.InputError) and "'rows'" in str(error)

    def _cancelled(self, indices: Any, dice: random.Random) -> bool:
        future = self.lookup.submit({"i": indices}, dice.choice(self.streams))
        time.sleep(0)
        return future.cancel() or self._is_right(future.result()["y"], indices)

    def _cancelled_endless(self, indices: Any, dice: random.Random) -> bool:
        future = self.branched.submit({"i": indices, "n": FOREVER}, dice.choice(self.streams))
        time.sleep(0)
        future.cancel()
        with suppress(CancelledError):
            return not future.result()
        return True

    def _timed_out(self, indices: Any, dice: random.Random) -> bool:
        with suppress(stolon.Timeout):
            return not self.branched.run({"i": indices, "n": FOREVER}, timeout=0.0002)
        return True
