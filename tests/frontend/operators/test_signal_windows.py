import numpy as np
import pytest

from tests.helpers.models import assert_close
from tests.helpers.sketches import assert_agrees, outputs

f32, i64 = np.float32, np.int64


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(run, op):
    assert_agrees(run, f"y = {op}(x) y1 = {op}<periodic=0>(x)", {"x": i64(9)}, 17)


def test_opset_29_has_the_usual_hamming_window(run):
    assert_close(outputs(run, "y = HammingWindow<periodic=0>(x)", {"x": i64(9)}, 29), [f32(np.hamming(9))])


@pytest.mark.parametrize(("mel_bins", "length"), [(80, 400), (8, 16)])
def test_mel_weights(run, mel_bins, length):
    feeds = {"x": i64(mel_bins), "length": i64(length), "rate": i64(16000), "low": f32(20), "high": f32(7600)}
    assert_agrees(run, f"y = MelWeightMatrix({', '.join(feeds)})", feeds)
