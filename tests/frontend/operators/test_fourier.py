import numpy as np
import pytest

from tests.helpers.models import assert_close
from tests.helpers.sketches import assert_agrees, noise, outputs

i64 = np.int64
LENGTHS = [1, 12, 600, 521]  # the last two are transformed by factors and by a chirp


def as_parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("length", LENGTHS)
def test_complex_signals(run, length):
    x = noise(2, length, 3, 2)
    z = x[..., 0] + 1j * x[..., 1]
    found = outputs(run, "y = DFT(x) y1 = DFT<inverse=1>(x)", {"x": x}, 17)
    assert_close(found, [as_parts(np.fft.fft(z, axis=1)), as_parts(np.fft.ifft(z, axis=1))])


@pytest.mark.parametrize("length", LENGTHS)
def test_real_signals_are_cut_or_padded_and_come_back(run, length):
    x = noise(2, 20, 1)
    nodes = "y = DFT<onesided=1>(x, n) y1 = DFT<onesided=1, inverse=1>(y, n)"
    fitted = np.pad(x, [(0, 0), (0, length), (0, 0)])[:, :length]
    assert_close(
        outputs(run, nodes, {"x": x}, 20, n=i64(length)), [as_parts(np.fft.rfft(fitted[..., 0])), fitted]
    )


@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
def test_stft(run, parts, onesided):
    nodes = f"y = STFT<onesided={onesided}>(x, step, window)"
    assert_agrees(run, nodes, {"x": noise(2, 50, parts)}, step=i64(3), window=noise(16))
