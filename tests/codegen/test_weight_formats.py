"""A new weight format, or a new shape of tile, takes one class and one line of a table."""

import numpy as np
import pytest

import stolon
from stolon.codegen import formats
from stolon.codegen.builder.values import select
from stolon.codegen.formats.format import WeightFormat
from stolon.core.dtypes import F32, I8
from tests.helpers import doc_examples
from tests.helpers.manual import ROOT, Page
from tests.helpers.models import assert_close, parse, run_interpreter


class Nibbles(WeightFormat):
    """Whole numbers from -8 to 7. A byte holds two columns that are four apart."""

    @classmethod
    def suiting(cls, left, weights, target):
        is_exact = weights.is_constant and np.isin(weights.array(), range(-8, 8)).all()
        return cls(F32, I8) if is_exact and weights.dtype == F32 else None

    def row_length(self, width):
        return width // 2

    def encode(self, rows):
        pairs = rows.astype(I8).reshape(*rows.shape[:-1], -1, 2, 4)
        return (pairs[..., 0, :] & 15 | pairs[..., 1, :] << 4).reshape(*rows.shape[:-1], -1)

    def load(self, row, column, lanes=1, mask=None):
        if lanes == 1:
            byte = (row + column // 8 * 4 + column % 4).load(mask=mask)
            return (select(column % 8 < 4, byte << 4, byte) >> 4).to(F32)
        length = max(lanes // 2, 4)
        bytes_ = (row + column // 8 * 4).load(length)
        places = range(column % 8, column % 8 + lanes)
        picks = [place // 8 * 4 + place % 4 + place % 8 // 4 * length for place in places]
        return ((bytes_ << 4).shuffle(picks, bytes_) >> 4).to(F32)


class NineRows(WeightFormat):
    def largest_tile(self, target):
        return super().largest_tile(target)._replace(rows=9, vectors=1)


@pytest.fixture
def first_in_the_table(monkeypatch, tmp_path):
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path))
    return lambda kind: monkeypatch.setattr(formats, "FORMATS", [kind, *formats.FORMATS])


def weight_bytes_after_checking(device):
    random = np.random.default_rng(0)
    kernel, matrix = (random.integers(-8, 8, shape).astype(F32) for shape in [(64, 8, 3, 3), (64, 128)])
    model = parse(
        """g (float[1,8,h,3] x) => (y) {
        c = Conv(x, kernel) t = Transpose<perm=[0,2,3,1]>(c) y = MatMul(t, matrix) }""",
        kernel=kernel,
        matrix=matrix,
    )
    with stolon.load(model, device=device) as loaded:
        for height in (3, 10, 50):  # one tile, a few, and many
            feeds = {"x": random.normal(size=(1, 8, height, 3)).astype(F32)}
            assert_close(loaded.run(feeds).values(), run_interpreter(model, feeds))
        return loaded.summary({"x": (1, 8, 3, 3)}).weight_bytes / (kernel.nbytes + matrix.nbytes)


def test_a_new_format_serves_the_cpu(first_in_the_table):
    first_in_the_table(Nibbles)
    assert weight_bytes_after_checking("cpu") == pytest.approx(1 / 8, abs=0.01)


def test_a_new_format_serves_a_gpu(first_in_the_table, gpu):
    first_in_the_table(Nibbles)
    assert weight_bytes_after_checking(gpu) == pytest.approx(1 / 8, abs=0.01)


def test_the_format_in_the_guide_works(first_in_the_table):
    page = Page(ROOT / "CONTRIBUTING.md")
    (block,) = (block for block in page.blocks_in("python") if "(WeightFormat)" in block.code)
    exec(block.code, scope := doc_examples.names(page))
    first_in_the_table(scope["Bytes"])
    assert weight_bytes_after_checking("cpu") == pytest.approx(1 / 4, abs=0.01)


def test_a_format_chooses_its_tile(first_in_the_table):
    first_in_the_table(NineRows)
    assert weight_bytes_after_checking("cpu") == pytest.approx(1, abs=0.01)
