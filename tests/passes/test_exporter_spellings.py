"""Layers as exporters spell them: each must be right, and reach the kernels that were written for it."""

import numpy as np
import pytest

from tests.helpers.kernels import families
from tests.helpers.models import (
    assert_close,
    optimised,
    parse,
    run_compiled,
    run_interpreter,
    run_onnxruntime,
)

rng = np.random.default_rng(0)


def noise(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def check(model, feeds, tolerance=1e-5):
    assert_close(run_compiled(model, feeds, fallback=False), run_onnxruntime(model, feeds), tolerance)


def test_caches_of_one_length_share_a_symbol_whatever_their_names():
    text = """g (float[a] k0, float[a] v0, float[b] k1, float[b] v1, float[c] k2)
        => (float[?] y, float[?] z) {
        y = Add(k2, k1) z = Add(k2, k0) }"""
    assert len({value.shape for value in optimised(parse(text)).inputs}) == 1


def test_a_mask_with_a_length_of_its_own_does_not_hide_attention():
    text = """g (float[S,8] q, float[8,P] past, float[8,S] k, float[T,8] v, float[1,T] mask)
        => (float[S,8] y) {
        keys = Concat<axis=1>(past, k) scores = MatMul(q, keys) masked = Add(mask, scores)
        weights = Softmax(masked) y = MatMul(weights, v) }"""
    model = parse(text)
    assert "attention" in families(model)
    shapes = {"q": (3, 8), "past": (8, 4), "k": (8, 3), "v": (7, 8), "mask": (1, 7)}
    check(model, {name: noise(*shape) for name, shape in shapes.items()})


@pytest.mark.parametrize("softmax_by_head", [False, True])
def test_attention_whose_heads_are_merged_with_the_batch(softmax_by_head):
    ending = (
        "apart = Softmax(masked) weights = Reshape(apart, merged)"
        if softmax_by_head
        else "together = Reshape(masked, merged) weights = Softmax(together)"
    )
    text = f"""g (float[6,5,8] q, float[6,7,8] k, float[6,7,4] v, float[6,1,7] slope, float[2,1,5,7] mask)
        => (float[6,5,4] y) {{
        keys = Transpose<perm=[0,2,1]>(k) scores = MatMul(q, keys) sloped = Add(scores, slope)
        heads = Reshape(sloped, split) masked = Add(heads, mask) {ending} y = MatMul(weights, v) }}"""
    model = parse(text, split=[2, 3, 5, 7], merged=[6, 5, 7])
    assert "attention" in families(model)
    shapes = {"q": (6, 5, 8), "k": (6, 7, 8), "v": (6, 7, 4), "slope": (6, 1, 7), "mask": (2, 1, 5, 7)}
    check(model, {name: noise(*shape) for name, shape in shapes.items()})


@pytest.mark.parametrize(("shape", "bias"), [([3, 2, 4, 6], (3, 1, 4, 6)), ([2, 3, 6, 4], (1, 3, 6, 4))])
def test_scores_that_are_regrouped_in_other_ways_keep_their_meaning(shape, bias):
    text = """g (float[2,3,4,8] q, float[2,3,8,6] k, float[2,3,6,8] v) => (float[2,3,4,8] y) {
        scores = MatMul(q, k) masked = Add(scores, mask) other = Reshape(masked, shape)
        moved = Add(other, bias) soft = Softmax(moved) weights = Reshape(soft, back)
        y = MatMul(weights, v) }"""
    model = parse(text, shape=shape, back=[2, 3, 4, 6], mask=noise(2, 1, 1, 6), bias=noise(*bias))
    check(model, {"q": noise(2, 3, 4, 8), "k": noise(2, 3, 8, 6), "v": noise(2, 3, 6, 8)})


def test_half_float_attention_is_fused():
    text = """g (float16[4,5,8] q, float16[2,1,6,8] k, float16[2,1,6,8] v, float16[5,6] mask)
        => (float16[4,5,8] y) {
        wide_k = Expand(k, wide) keys = Reshape(wide_k, merged)
        wide_v = Expand(v, wide) values = Reshape(wide_v, merged)
        columns = Transpose<perm=[0,2,1]>(keys) scaled = Mul(columns, scale)
        scores = MatMul(q, scaled) masked = Add(scores, mask) soft = Softmax(masked)
        undefined = IsNaN(soft) weights = Where(undefined, zero, soft) y = MatMul(weights, values) }"""
    model = parse(text, wide=[2, 2, 6, 8], merged=[4, 6, 8], scale=np.float16(0.3), zero=np.float16(0))
    shapes = {"q": (4, 5, 8), "k": (2, 1, 6, 8), "v": (2, 1, 6, 8), "mask": (5, 6)}
    feeds = {name: noise(*shape, dtype=np.float16) for name, shape in shapes.items()}
    feeds["mask"][0] = -np.inf
    assert "attention" in families(model)
    assert_close(run_compiled(model, feeds), run_interpreter(model, feeds), 5e-3)


@pytest.mark.parametrize("groups", [1, 2, 4, 6, 12])
def test_a_group_norm_spelled_as_an_instance_norm(groups):
    text = """g (float[N,6,H,4] x) => (float[N,6,H,4] y) {
        shape = Shape(x) grouped = Reshape(x, groups)
        normal = InstanceNormalization(grouped, scale, bias) y = Reshape(normal, shape) }"""
    model = parse(text, groups=[0, groups, -1], scale=noise(groups), bias=noise(groups))
    check(model, {"x": noise(2, 6, 5, 4) + 3})


@pytest.mark.parametrize("most", [1, 7, 1000])
def test_suppression_of_more_boxes_than_a_block(most):
    text = """g (float[2,400,4] boxes, float[2,3,400] scores) => (int64[K,3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    model = parse(text, most=[most], overlap=np.float32([0.3]), least=np.float32([-1]))
    feeds = {"boxes": noise(2, 400, 4), "scores": noise(2, 3, 400)}
    feeds["scores"][0, 1] = -2
    np.testing.assert_array_equal(*run_compiled(model, feeds), *run_onnxruntime(model, feeds))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_scales_that_follow_from_sizes_cost_no_compilation(mode):
    text = f"""g (float[1,2,H,W] x, float[A,B] like) => (float[1,2,?,?] y) {{
        shape = Shape(x) extents = Slice(shape, two, four) sizes = Shape(like)
        have = Cast<to=1>(extents) want = Cast<to=1>(sizes) ratios = Div(want, have)
        scales = Concat<axis=0>(ones, ratios) y = Resize<mode="{mode}">(x, scales) }}"""
    model = parse(text, opset=10, two=[2], four=[4], ones=np.float32([1, 1]))
    assert optimised(model).outputs is not None
    for extents, sizes in [((3, 5), (7, 10)), ((4, 4), (4, 9)), ((8, 9), (3, 4)), ((1, 7), (5, 2))]:
        check(model, {"x": noise(1, 2, *extents), "like": noise(*sizes)})


@pytest.mark.parametrize("groups", [2, 4, 5])
def test_a_channel_shuffle(groups):
    text = """g (float[N,20,3,2] x) => (float[N,20,3,2] y) {
        apart = Reshape(x, split) mixed = Transpose<perm=[0,2,1,3,4]>(apart) y = Reshape(mixed, merged) }"""
    check(parse(text, split=[0, groups, -1, 3, 2], merged=[0, 20, 3, 2]), {"x": noise(2, 20, 3, 2)})


@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (3, 0.6), (19, 0.75)])
def test_narrow_and_wide_response_norms(size, beta):
    text = f"""g (float[2,12,3,2] x) => (float[2,12,3,2] y) {{
        y = LRN<size={size}, alpha=0.5, beta={beta}>(x) }}"""
    check(parse(text), {"x": noise(2, 12, 3, 2)})


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [5, 40])
def test_a_sort_puts_ties_and_both_zeros_in_their_first_order(largest, k):
    text = f"""g (float[40,3] x) => (float[?,3] values, int64[?,3] places) {{
        values, places = TopK<axis=0, largest={largest}>(x, k) }}"""
    x = rng.choice(np.float32([-np.inf, -2, -1e-30, -0.0, 0, 1e-30, 3, np.inf]), (40, 3))
    _, places = run_compiled(parse(text, k=[k]), {"x": x})
    np.testing.assert_array_equal(places, np.argsort(-x if largest else x, 0, kind="stable")[:k])
