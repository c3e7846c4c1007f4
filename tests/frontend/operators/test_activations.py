import math

import numpy as np
import pytest

from stolon.core.errors import InputError
from tests.helpers.sketches import SPECIAL, assert_agrees, noise, outputs

ACTIVATIONS = [
    "Relu",
    "LeakyRelu<alpha=2.0>",
    "Elu<alpha=0.5>",
    "Selu",
    "Celu<alpha=2.0>",
    "HardSigmoid",
    "HardSwish",
    "Softsign",
    "Softplus",
    "Mish",
    "Gelu",
    'Gelu<approximate="tanh">',
    "Sigmoid",
    "Tanh",
]


@pytest.mark.parametrize("op", [*ACTIVATIONS, "ThresholdedRelu", "Shrink<bias=0.25, lambd=1.0>"])
def test_agrees_near_zero_and_far_from_it(run, op):
    for x in (noise(37), SPECIAL[np.isfinite(SPECIAL)]):
        assert_agrees(run, f"y = {op}(x)", {"x": x})


@pytest.mark.parametrize("op", ACTIVATIONS)
def test_nan_propagates(run, op):
    (y,) = outputs(run, f"y = {op}(x)", {"x": np.float32([np.nan, 1])})
    assert np.isnan(y).tolist() == [True, False]


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [("Softplus", -50, math.exp(-50)), ("Softplus", 1e30, 1e30), ("Elu", -1e-10, -1e-10)],
)
def test_tails_keep_their_precision(run, op, x, expected):
    (y,) = outputs(run, f"y = {op}(x)", {"x": np.float32([x])})
    np.testing.assert_allclose(y, [expected], rtol=1e-5)


def test_half_floats_are_rounded_once(run):
    (y,) = outputs(run, "y = Gelu(x)", {"x": np.float16([-3.5])})
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, [-1.75 * math.erfc(3.5 / math.sqrt(2))], rtol=2e-3)


def test_prelu_broadcasts_its_slope(run):
    assert_agrees(run, "y = PRelu(x, slope)", {"x": noise(2, 3, 4)}, 9, slope=noise(3, 1))


@pytest.mark.parametrize("op", ["SwiGLU", "GeGLU"])
def test_a_gate_does_not_broadcast(run, op):
    with pytest.raises(InputError, match="must match"):
        outputs(run, f"y = {op}(x, b)", {"x": noise(3), "b": noise(1)}, 29)
