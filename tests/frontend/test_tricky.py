"""Small valid graphs of the kinds that runtimes get wrong: (opset, graph, feeds, right answers)."""

import numpy as np
import pytest

from tests.helpers.models import assert_close, parse

f16, f32, i64 = np.float16, np.float32, np.int64
SQUARE = np.arange(9, dtype=f32).reshape(3, 3)
NAN = f32([[1, np.nan, 8], [2, 3, 4]])

CASES = {
    # A rewrite must check all that it assumes.
    "transpose that permutes nothing": (
        13,
        "g (float[3,3] x, float[3,3] w) => (float[3,3] y) { t = Transpose<perm=[0,1]>(x) y = MatMul(t, w) }",
        {"x": SQUARE, "w": SQUARE},
        [SQUARE @ SQUARE],
    ),
    "zero padding before a max pool": (
        19,
        """g (float[1,1,4,4] x) => (float[1,1,2,2] y) <int64[8] p = {0,0,1,1,0,0,1,1}> {
            t = Pad(x, p) y = MaxPool<kernel_shape=[3,3], strides=[3,3]>(t) }""",
        {"x": -np.ones((1, 1, 4, 4), f32)},
        [np.zeros((1, 1, 2, 2), f32)],
    ),
    "a lossy cast in a chain": (
        13,
        "g (float[3] x) => (bool[3] y) { t = Cast<to=6>(x) y = Cast<to=9>(t) }",
        {"x": f32([-0.4, 0.7, 1.5])},
        [np.array([False, False, True])],
    ),
    # Empty tensors are ordinary.
    "product over an empty axis": (
        13,
        "g (float[2,K] a, float[K,3] b) => (float[2,3] y) { y = MatMul(a, b) }",
        {"a": np.zeros((2, 0), f32), "b": np.zeros((0, 3), f32)},
        [np.zeros((2, 3), f32)],
    ),
    # Borders and rounding.
    "slice backwards in steps": (
        13,
        """g (float[N] x) => (float[M] y)
            <int64[1] s = {10}, int64[1] e = {1}, int64[1] a = {0}, int64[1] k = {-4}> {
            y = Slice(x, s, e, a, k) }""",
        {"x": np.arange(12, dtype=f32)},
        [f32([10, 6, 2])],
    ),
    "average of a window that hangs over the end": (
        19,
        """g (float[1,1,3] x) => (float[1,1,2] y) {
            y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x) }""",
        {"x": f32([[[2, 4, 9]]])},
        [f32([[[3, 9]]])],
    ),
    # Integers are exact, and NaN propagates.
    "large integer division truncates": (
        14,
        "g (int64[3] a, int64[3] b) => (int64[3] y) { y = Div(a, b) }",
        {"a": i64([2**55 + 3, -7, 7]), "b": i64([3, 2, -2])},
        [i64([(2**55 + 3) // 3, -3, -3])],
    ),
    "NaN through Min with a scalar": (
        13,
        "g (float[3] x) => (float[3] y) <float[1] c = {5}> { y = Min(x, c) }",
        {"x": f32([1, np.nan, 8])},
        [f32([1, np.nan, 5])],
    ),
    # The opset decides the meaning.
    "softmax before opset 13 flattens": (
        11,
        "g (float[2,2,2] x) => (float[2,2,2] y) { y = Softmax(x) }",
        {"x": np.zeros((2, 2, 2), f32)},
        [np.full((2, 2, 2), 0.25, f32)],
    ),
    # What a model declares is a hint, not a promise.
    "one name on two different sizes": (
        13,
        "g (float[N,N] x) => (float[N,N] y) { y = Transpose(x) }",
        {"x": SQUARE[:2]},
        [SQUARE[:2].T],
    ),
    "an initializer that is also an input": (
        13,
        "g (int64[1] n) => (float[N] y) <int64[1] n = {3}> { y = ConstantOfShape<value=float[1]{2}>(n) }",
        {"n": i64([5])},
        [np.full(5, 2, f32)],
    ),
    "a branch reads an outer constant": (
        16,
        """g (bool c) => (float[2] y) <float[2] k = {1, 2}> {
            y = If<then_branch = a () => (float[2] p) { p = Neg(k) },
                   else_branch = b () => (float[2] q) { q = Identity(k) }>(c) }""",
        {"c": np.array(False)},
        [f32([1, 2])],
    ),
}

# Others of the same families.
CASES |= {
    "two transposes that do not cancel": (
        13,
        """g (float[2,2,2] x) => (float[2,2,2] y) {
            t = Transpose<perm=[1,2,0]>(x) y = Transpose<perm=[1,2,0]>(t) }""",
        {"x": SQUARE.ravel()[:8].reshape(2, 2, 2)},
        [SQUARE.ravel()[:8].reshape(2, 2, 2).transpose(2, 0, 1)],
    ),
    "padding with ones before a convolution": (
        19,
        """g (float[1,1,2] x) => (float[1,1,2] y)
            <int64[6] p = {0,0,1,0,0,1}, float v = {1}, float[1,1,3] w = {1,1,1}> {
            t = Pad(x, p, v) y = Conv(t, w) }""",
        {"x": f32([[[2, 3]]])},
        [f32([[[6, 6]]])],
    ),
    "a factor of one that broadcasts": (
        13,
        "g (float[3] x) => (float[2,3] y) <float[2,1] k = {1,1}> { y = Mul(x, k) }",
        {"x": SQUARE[1]},
        [SQUARE[[1, 1]]],
    ),
    "a factor of zero keeps NaN": (
        13,
        "g (float[2,3] x) => (float[2,3] y) <float k = {0}> { y = Mul(x, k) }",
        {"x": NAN},
        [NAN * 0],
    ),
    "a round trip through float16": (
        13,
        "g (float[2] x) => (float[2] y) { t = Cast<to=10>(x) y = Cast<to=1>(t) }",
        {"x": f32([2049, 1e6])},
        [f32([2048, np.inf])],
    ),
    "a round trip through int8": (
        13,
        "g (int64[2] x) => (int64[2] y) { t = Cast<to=3>(x) y = Cast<to=7>(t) }",
        {"x": i64([200, -129])},
        [i64([-56, 127])],
    ),
    "an empty product still adds its bias": (
        13,
        "g (float[3,K] a, float[K,3] b, float[3] c) => (float[3,3] y) { y = Gemm(a, b, c) }",
        {"a": SQUARE[:, :0], "b": SQUARE[:0], "c": SQUARE[1]},
        [SQUARE[[1, 1, 1]]],
    ),
    "reductions of nothing": (
        20,
        """g (float[N] x) => (float s, float p, float m) {
            s = ReduceSum<keepdims=0>(x) p = ReduceProd<keepdims=0>(x) m = ReduceMax<keepdims=0>(x) }""",
        {"x": f32([])},
        [f32(0), f32(1), f32(-np.inf)],
    ),
    "slice backwards past the start": (
        13,
        """g (float[N] x) => (float[M] y)
            <int64[1] s = {99}, int64[1] e = {-9223372036854775807}, int64[1] a = {0}, int64[1] k = {-2}> {
            y = Slice(x, s, e, a, k) }""",
        {"x": SQUARE.ravel()},
        [f32([8, 6, 4, 2, 0])],
    ),
    "a last window that would start in the padding": (
        22,
        """g (float[1,1,2] x) => (float[1,1,N] y) {
            y = MaxPool<kernel_shape=[1], strides=[2], ceil_mode=1>(x) }""",
        {"x": f32([[[2, 4]]])},
        [f32([[[2]]])],
    ),
    "halves round to even": (
        13,
        "g (float[4] x) => (float[4] y) { y = Round(x) }",
        {"x": f32([0.5, 1.5, 2.5, -2.5])},
        [f32([0, 2, 2, -2])],
    ),
    "large integers add and multiply exactly": (
        13,
        """g (int64[1,2] a) => (int64[1,1] s, int64[1,1] p)
            <int64[2,1] w = {1,2}> { s = ReduceSum(a) p = MatMul(a, w) }""",
        {"a": i64([[2**60, 1]])},
        [i64([[2**60 + 1]]), i64([[2**60 + 2]])],
    ),
    "the two remainders": (
        13,
        "g (int64[2] a, int64[2] b) => (int64[2] m, int64[2] f) { m = Mod(a, b) f = Mod<fmod=1>(a, b) }",
        {"a": i64([-7, 7]), "b": i64([3, -3])},
        [i64([2, -2]), i64([-1, 1])],
    ),
    "NaN through Relu and ReduceMax": (
        13,
        "g (float[2,3] x) => (float[2,3] r, float[2,1] m) { r = Relu(x) m = ReduceMax<axes=[1]>(x) }",
        {"x": NAN},
        [NAN, f32([[np.nan], [4]])],
    ),
    "hardmax before opset 13 flattens": (
        11,
        "g (float[1,3,3] x) => (float[1,3,3] y) { y = Hardmax(x) }",
        {"x": SQUARE[None]},
        [(SQUARE[None] == 8).astype(f32)],
    ),
    "an output that is declared with the wrong size": (
        13,
        "g (float[N,3] x) => (float[N,3] y) { y = Concat<axis=0>(x, x) }",
        {"x": SQUARE},
        [np.vstack([SQUARE, SQUARE])],
    ),
    "one name on sizes that broadcast": (
        13,
        "g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }",
        {"a": f32([1]), "b": SQUARE[1]},
        [SQUARE[1] + 1],
    ),
    "a branch reads an initializer that is fed": (
        16,
        """g (bool c, float[2] k) => (float[2] y) <float[2] k = {1, 2}> {
            y = If<then_branch = a () => (p) { p = Neg(k) }, else_branch = b () => (q) { q = Abs(k)
            }>(c) }""",
        {"c": np.array(True), "k": f32([5, 6])},
        [f32([-5, -6])],
    ),
    "a body's input hides an outer constant": (
        16,
        """g (int64 n, float x) => (float y) <float k = {100}> {
            y = Loop<body = b (int64 i, bool go, float k) => (bool go, float t) { t = Add(k, k)
            }>(n, "", x) }""",
        {"n": np.array(3), "x": np.array(1, f32)},
        [f32(8)],
    ),
}

# Files that ONNX Runtime runs are in use, and were checked against it.
CASES |= {
    "a resized sample exactly between two pixels": (
        17,
        """g (float[1,20] x) => (float[1,6] y) <int64[2] s = {1,6}> {
            y = Resize<mode="nearest", nearest_mode="round_prefer_ceil">(x, "", "", s) }""",
        {"x": np.arange(20, dtype=f32)[None]},
        [f32([[1, 5, 8, 11, 15, 18]])],
    ),
    "a half-float norm whose squares pass 65,504": (
        17,
        """g (float16[1,4] x) => (float16[1,4] y) {
            s = Mul(x, x) m = ReduceMean<axes=[-1]>(s) r = Sqrt(m) y = Div(x, r) }""",
        {"x": f16([[300, -300, 300, -300]])},
        [f16([[1, -1, 1, -1]])],
    ),
    "a half-float residual that passes 65,504 between two products": (
        17,
        """g (float16[1,2] x, float16[2,2] up, float16[2,2] down) => (float16[1,2] y) {
            h = MatMul(x, up) r = Add(h, h) y = MatMul(r, down) }""",
        {"x": f16([[256, 128]]), "up": f16(np.eye(2) * 512), "down": f16(np.eye(2) / 1024)},
        [f16([[256, 128]])],
    ),
    "a scaler on integers, from a domain that is not imported": (
        17,
        """g (int64[1,2] x) => (float[1,2] y) {
            y = ai.onnx.ml.Scaler<offset=[1.5,0.5], scale=[0.5,0.25]>(x) }""",
        {"x": i64([[2, 3]])},
        [f32([[0.25, 0.625]])],
    ),
    "words of a text": (
        17,
        """g (string[1] x) => (string[1,N] y) {
            y = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="#", tokenexp="[a-z]+">(x) }""",
        {"x": np.array(["red, green blue"], object)},
        [np.array([["red", "green", "blue"]], object)],
    ),
    "an operator that left the standard": (
        8,
        "g (float[1,2,1,1] x) => (float[1,2,1,1] y) { y = ImageScaler<scale=0.5, bias=[1.0,2.0]>(x) }",
        {"x": f32([[[[2]], [[4]]]])},
        [f32([[[[2]], [[4]]]])],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_tricky_graph(run, name):
    opset, text, feeds, expected = CASES[name]
    assert_close(run(parse(text, opset), feeds), expected, tolerance=0)
