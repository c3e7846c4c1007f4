"""A kernel overwrites a source that dies with it only where no element is needed again."""

import numpy as np
import pytest

from stolon.backends.cpu.target import runnable_targets
from stolon.program.program import Address, Repeat
from stolon.program.sharing import share_in_place
from tests.helpers import random_steps as steps
from tests.helpers.fences import guarded_memory
from tests.helpers.models import assert_close, load_for, parse, run_interpreter
from tests.helpers.random_graphs import GRAPHS, Sketch, assert_agree
from tests.helpers.schedules import launch, schedule_of
from tests.helpers.systems import name_of_target

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32) / 4


def overwrites(model, feeds, target):
    """How many results took their source's place, in a run that must give the right answer."""
    with guarded_memory(), load_for(model, [target], 2) as compiled:
        assert_close(compiled.run(feeds).values(), run_interpreter(model, feeds), 1e-4)
        (table,) = compiled._variants().latest.tables
        placements = table.placements()
    return len(placements) - len({placement.offset for placement in placements})


@pytest.mark.sweep
@pytest.mark.parametrize("target", runnable_targets(), ids=name_of_target)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Softmax<axis=1>(a)  b = Sqrt(s)", 1),
        ("b = LayerNormalization(a, row)", 1),
        ("p = MatMul(a, w)  q = MatMul(p, w)  b = Add(q, a)", 1),
        ("p = MatMul(a, w)  b = Add(p, a)", 0),  # `a` is the product's own operand
        ("p = MatMul(a, w)  q = MatMul(p, w)  t = Transpose(a)  b = Add(q, t)", 0),
        ("p = MatMul(a, w)  q = MatMul(p, w)  t = Transpose(a)  s = Mul(a, t)  b = Add(q, s)", 0),
        ("p = MatMul(a, w)  q = MatMul(p, w)  t = Gather(a, picks)  b = Add(q, t)", 0),
        ("p = MatMul(a, w)  q = MatMul(p, w)  t = Gather(a, one)  s = Mul(a, t)  b = Add(q, s)", 0),
        ("s = Softmax<axis=1>(a)  p = MatMul(s, w)  b = MatMul(a, p)", 0),  # `a` is needed later
    ],
)
def test_matrices(body, expected, target):
    text = f"g (float[75,75] x) => (float[] y) {{ a = MatMul(x, w)  {body}  y = MatMul(b, w) }}"
    model = parse(text, w=noise(75, 75), row=noise(75), picks=RANDOM.permutation(75), one=np.array(1))
    assert overwrites(model, {"x": noise(75, 75)}, target) == expected


@pytest.mark.sweep
@pytest.mark.parametrize("target", runnable_targets(), ids=name_of_target)
@pytest.mark.parametrize("group", [1, 68])
@pytest.mark.parametrize(("operand", "expected"), [("a", 0), ("p", 1)])
def test_a_convolution_overwrites_its_residual_but_never_its_input(operand, expected, group, target):
    conv = f"Conv<pads=[1,1,1,1], group={group}>"
    text = f"""g (float[N,68,21,19] x) => (float[] y) {{
        a = {conv}(x, w)  p = {conv}(a, w)  q = {conv}({operand}, v)  b = Add(q, a)  y = {conv}(b, w) }}"""
    model = parse(text, w=noise(68, 68 // group, 3, 3) / 4, v=noise(68, 68 // group, 3, 3) / 4)
    assert overwrites(model, {"x": noise(1, 68, 21, 19)}, target) == expected


def residual(g, x):
    """`x` is stored, read by other kernels, and at last added to their result, perhaps in another order."""
    y = x = steps.as_float(g, x)
    for step in g.random.choices((steps.normalise, steps.cumulate, steps.transpose, steps.unary), k=3):
        if (result := step(g, y)) is not None and result.shape == x.shape:
            y = result
    return g.node("Add", x, y, rounds=True)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(GRAPHS // 3))
def test_random_graphs_that_invite_it(seed):
    others = (steps.binary, steps.matmul, steps.conv, steps.transpose, steps.gather, steps.reduce)
    sketch = Sketch(seed, (*others, *(residual, steps.normalise) * 4))
    sketch.outputs = sketch.outputs[-1:]
    model, target = sketch.model(), sketch.pick(runnable_targets())
    with guarded_memory(), load_for(model, [target], sketch.pick((1, 3))) as compiled:
        for feeds in sketch.feeds if sketch.symbols else sketch.feeds[:1]:
            assert_agree(sketch, compiled.run(feeds).values(), run_interpreter(model, feeds), "compiled")


def buffers(launches, sizes=(1, 8, 8, 8, 1), repeats=()):
    schedule = schedule_of(launches, sizes, repeats)
    return share_in_place(schedule.segment(), schedule.slots).buffers


CHAIN = [launch(i, [i], [i + 1], ((i, i + 1),)) for i in range(4)]


def test_a_chain_in_place_is_one_buffer():
    assert buffers(CHAIN) == [(1, 0, 3)]


def test_sharing_ends_where_fitting_breaks_its_terms():
    shifted = CHAIN[1]._replace(arguments=(Address(1, 4), Address(2)))
    twice = CHAIN[1]._replace(arguments=(Address(1), Address(1), Address(2)))
    assert buffers([CHAIN[0], shifted, *CHAIN[2:]]) == [(1, 0, 1), (2, 1, 3)]
    assert buffers([CHAIN[0], twice, *CHAIN[2:]]) == [(1, 0, 1), (2, 1, 3)]
    assert buffers(CHAIN, sizes=(1, 4, 8, 8, 1)) == [(1, 0, 1), (2, 1, 3)]
    assert buffers(CHAIN, repeats=[Repeat(1, 1, 2)]) == [(1, 0, 1), (2, 1, 3)]
    assert buffers([*CHAIN[:2], *CHAIN[1:]]) == [(1, 0, 2), (2, 1, 4)]
