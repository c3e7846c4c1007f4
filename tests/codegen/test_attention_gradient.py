"""The fused gradient of attention, against the general rule in float64."""

import numpy as np
import pytest

from tests.helpers.attention import STEPS, layer
from tests.helpers.fences import fenced
from tests.helpers.gradients import compiled_gradients, settled
from tests.helpers.interpreter import interpret
from tests.helpers.kernels import WIDTHS
from tests.helpers.models import assert_close, load_for


@pytest.mark.sweep
@pytest.mark.parametrize("width", sorted(WIDTHS))
@pytest.mark.parametrize(
    ("steps", "heads", "depth", "columns"),
    [
        ("plain", (), 16, 80),
        ("biased", (2, 3), 32, 32),
        ("masked", (2,), 96, 16),
        ("emptied", (2, 1), 16, 48),
    ],
)
def test_fused_gradients(width, steps, heads, depth, columns):
    rng, runs = np.random.default_rng(0), []
    for queries, keys in [(7, 9), (70, 131), (129, 3), (1, 20), (5, 1), (0, 4), (4, 0)]:
        shapes = {"a": (queries, depth), "b": (keys, depth), "c": (keys, columns)}
        mask = rng.random((queries, keys)) < 0.3
        mask[2:3] = True
        runs.append({x: np.float32(rng.normal(size=heads + shape) / 2) for x, shape in shapes.items()})
        runs[-1] = {name: fenced(x) for name, x in (runs[-1] | {"mask": mask}).items()}
    single, double = (layer(STEPS[steps], dtype, heads, depth, columns) for dtype in (np.float32, np.float64))
    assert "attention_gradient" in [node.op for node in settled(single, runs[0])[0].nodes]

    compiled = compiled_gradients(
        single, runs, lambda model, threads: load_for(model, [WIDTHS[width]], threads)
    )
    for feeds, (_, *found) in zip(runs, compiled, strict=True):
        wide = {name: x if name == "mask" else np.float64(x) for name, x in feeds.items()}
        _, *exact = interpret(*settled(double, wide))
        assert_close(found, map(np.float32, exact), 2e-5)
        assert_close(interpret(*settled(single, feeds))[1:], map(np.float32, exact), 2e-5)
