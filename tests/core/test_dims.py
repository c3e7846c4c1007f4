import operator
import random

import pytest

from stolon.core import dims
from stolon.core.dims import Expr, bounds, ceil_div, evaluate, exact_quotient, linear_form, symbol, symbols_in

N, M, S = symbol("n"), symbol("m"), symbol("s", signed=True)
POINTS = [{"n": n, "m": m, "s": s} for n in (0, 1, 7, 4096) for m in (0, 1, 6) for s in (-9, 0, 5)]

# Each operation on sizes, beside the same one on integers.
OPERATIONS = [
    *((op, op) for op in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (dims.maximum, max),
    (dims.minimum, min),
]


def random_size(rng, depth):
    """A size, and its value at each point by plain arithmetic: None where that divides by zero."""
    if depth == 0:
        leaf = rng.choice([N, N, M, S, -3, 1, 2, 3, 4, 6])
        return leaf, [evaluate(leaf, point) for point in POINTS]
    symbolic, plain = rng.choice(OPERATIONS)
    (a, lefts), (b, rights) = random_size(rng, depth - 1), random_size(rng, rng.choice([0, depth - 1]))
    divides = plain in (operator.floordiv, operator.mod)
    if divides and b == 0:
        return a, lefts
    pairs = zip(lefts, rights, strict=True)
    return symbolic(a, b), [None if None in (x, y) or (divides and not y) else plain(x, y) for x, y in pairs]


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_values_and_bounds_hold_them(seed):
    rng = random.Random(seed)
    for _ in range(200):
        size, values = random_size(rng, rng.randint(1, 4))
        low, high = bounds(size)
        for point, value in zip(POINTS, values, strict=True):
            assert value is None or low <= evaluate(size, point) == value <= high, (size, point)
        if isinstance(size, Expr):
            scale, core, offset = linear_form(size)
            assert scale * core + offset == size


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((N + M) * (N - M), N * N - M * M),
        (N + 3 - N, 3),
        (12 * N * M // (4 * M), 3 * N),
        ((4 * N + 3) // 4, N),
        ((2 * N + 1) // 4, N // 2),
        (ceil_div(ceil_div(N, 2), 2), ceil_div(N, 4)),
        (dims.maximum(N, M), dims.maximum(M, N)),
        (dims.maximum(N, 0), N),
        (dims.minimum(N // 2, N), N // 2),
    ],
)
def test_equal_sizes_have_one_form(a, b):
    assert (a, hash(a)) == (b, hash(b))


def test_bounds_see_through_rounding():
    assert bounds(N % 8) == bounds(S % 8) == bounds(ceil_div(N, 8) * 8 - N) == (0, 7)


def test_exact_quotient():
    assert exact_quotient(N * N - M * M, N + M) == N - M
    assert exact_quotient(N * M + 1, N) is None
    assert exact_quotient(N, 0) is None


def test_symbols_are_found_inside_calls():
    assert symbols_in(dims.maximum(N // 2, S), 3) == {"n", "s"}


def test_a_size_has_no_truth_value():
    with pytest.raises(TypeError, match="run time"):
        bool(N)
