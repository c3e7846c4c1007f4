"""Products of 8-bit integers are exact with every instruction that this machine has."""

from dataclasses import replace

import numpy as np
import pytest

from stolon.backends.cpu.target import named_target, runnable_targets
from stolon.core.dtypes import I8, U8
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.storage.source import Source
from tests.helpers.fences import fenced, guarded_memory
from tests.helpers.models import load_for, parse, run_interpreter

TARGETS = {"host" if i == 0 else f"{x.cpu}-{len(x.features)}": x for i, x in enumerate(runnable_targets())}
PAIRS = [(U8, I8), (I8, I8), (U8, U8), (I8, U8)]


def levels(dtype, *shape):
    """Half of them are extreme, where a sum of pairs would saturate."""
    random, limits = np.random.default_rng(shape), np.iinfo(dtype)
    anywhere = random.integers(limits.min, limits.max + 1, shape)
    return np.where(
        random.random(shape) < 0.5, random.choice([limits.min, limits.max], shape), anywhere
    ).astype(dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("left", "right"), PAIRS, ids=str)
def test_matmuls_and_convolutions_are_exact(target, left, right):
    model = parse(
        f"""g ({left}[n,1100] x, {left}[1,36,h,5] image, {right}[1100,9] given) => (y, z, c) {{
            y = MatMulInteger(x, w)
            z = MatMulInteger(x, given)
            c = ConvInteger<pads=[1,0,1,2], group=2>(image, filters) }}""",
        w=levels(right, 1100, 37),
        filters=levels(right, 10, 18, 3, 3),
    )
    with guarded_memory(), load_for(model, [TARGETS[target]], 2) as loaded:
        for rows in (1, 2, 3, 5, 13):
            feeds = {"x": levels(left, rows, 1100), "image": levels(left, 1, 36, rows, 5)}
            feeds["given"] = levels(right, 1100, 9)
            found = loaded.run({name: fenced(array) for name, array in feeds.items()})
            for actual, expected in zip(found.values(), run_interpreter(model, feeds), strict=True):
                np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("level", "instructions"),
    [
        ("armv8-a", "smlal smlal smlal smlal"),
        ("armv8.4-a", "sdot sdot udot udot"),
        ("armv8.6-a", "usmmla smmla ummla usdot"),
    ],
)
def test_arm_uses_the_best_instruction_that_it_has(level, instructions):
    target = replace(named_target(level), triple="aarch64-unknown-linux-gnu")
    for (left, right), instruction in zip(PAIRS, instructions.split(), strict=True):
        model = parse(f"g ({left}[n,64] x) => (y) {{ y = MatMulInteger(x, w) }}", w=levels(right, 64, 32))
        assert f"\t{instruction}\t" in OnnxCompiler(Source(model.SerializeToString())).assembly(target, "*")
