import numpy as np
import pytest

from stolon.core.errors import InputError, ModelError
from tests.helpers.models import assert_close
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs
from tests.helpers.sweeps import Draw

f32, i32 = np.float32, np.int32


@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (3, 4)])
def test_gemm_broadcasts_its_addend(run, shape):
    nodes = "y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, w, c)"
    assert_agrees(run, nodes, {"x": noise(5, 3), "c": noise(*shape)}, 7, w=noise(4, 5))


def test_gemm_takes_a_batch_from_opset_29(run):
    x, w = noise(2, 5, 3), noise(5, 4)
    assert_close(outputs(run, "y = Gemm<transA=1>(x, w)", {"x": x}, 29, w=w), [x.swapaxes(1, 2) @ w])


def test_gemm_scales_integers_by_a_fraction(run):
    assert_gives(run, "y = Gemm<alpha=0.5>(x, w)", {"x": i32([[2, 4]])}, i32([[11]]), w=i32([[1], [5]]))


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 0), (0, 3))]
)
def test_matmul(run, a, b):
    x, w = noise(*a), noise(*b)
    assert_close(outputs(run, "y = MatMul(x, w)", {"x": x, "w": w}), [x @ w])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd, bkhd -> bqhk", [(2, 3, 4, 5), (2, 6, 3, 5)]),
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 5)]),
        ("ai,bi,ci->cab", [(2, 3), (4, 3), (5, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("a...,...b->b...a", [(2, 3), (3, 4)]),
        ("iji,j->i", [(3, 2, 3), (2,)]),
        ("ij,kl->li", [(2, 3), (4, 5)]),
        ("ij,ij->", [(2, 1), (2, 3)]),
        ("aB", [(2, 3)]),
        (",i", [(), (3,)]),
    ],
)
def test_einsum(run, equation, shapes):
    draw = Draw(0)
    feeds = {name: draw.floats(*shape) for name, shape in zip("xwv", shapes, strict=False)}
    found = outputs(run, f'y = Einsum<equation="{equation}">({", ".join(feeds)})', feeds)
    assert_close(found, [np.einsum(equation, *feeds.values())])


@pytest.mark.parametrize("equation", ["i->i", "ij->k", "ij->ii", "ij,jk", "i.j"])
def test_a_bad_equation(run, equation):
    with pytest.raises(ModelError, match="Einsum"):
        outputs(run, f'y = Einsum<equation="{equation}">(x)', {"x": noise(2, 3)})


def test_a_label_has_one_size(run):
    with pytest.raises(InputError, match="Einsum"):
        outputs(run, 'y = Einsum<equation="i,i">(x, w)', {"x": noise(2), "w": noise(3)})
