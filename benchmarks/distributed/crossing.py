"""Time a tensor of 64 MiB from one local stage to the next.

The first stage adds a row to a column, and the second takes the maximum. So the time includes writing the
tensor once and reading it once. With another version's `src` on PYTHONPATH, it times that version.
"""

import time
from statistics import median

import numpy as np
import onnx

import stolon

SIDE, RUNS = 4096, 30
MODEL = f"""<ir_version: 10, opset_import: ["" : 21]>
    g (float[{SIDE}, 1] column, float[1, {SIDE}] row) => (float[1, 1] y) {{
        large = Add(column, row)
        y = ReduceMax(large)
    }}"""


def main() -> None:
    numbers = np.arange(SIDE, dtype=np.float32)
    feeds, seconds = {"column": numbers[:, None], "row": numbers[None]}, []
    with stolon.load(onnx.parser.parse_model(MODEL), stages=2, threads=1) as model:
        for _ in range(RUNS):
            start = time.perf_counter()
            if model.run(feeds)["y"] != 2 * (SIDE - 1):
                raise SystemExit("the result is wrong")
            seconds.append(time.perf_counter() - start)
    print(f"a run in which 64 MiB cross takes {median(seconds) * 1e3:.1f} ms")
