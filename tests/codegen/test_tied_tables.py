"""An embedding table stays packed, and is stored once if a matmul has the same weights."""

import ml_dtypes
import numpy as np
import pytest

import stolon
from stolon.backends.cpu.target import runnable_targets
from tests.codegen.test_packed_weights import error, packed
from tests.helpers.fences import guarded_memory
from tests.helpers.models import load_for, parse
from tests.helpers.systems import name_of_target

f32, ROWS = np.float32, 4099  # the last panel is not full
INDICES = np.array([[0, 1, 47, 48, 63, 64], [ROWS - 1, -1, -ROWS, 2000, -77, 2000]])
HEAD = "g (int64[batch, n] i, float[m, {}] x) => (rows, y)"


def floats(dtype=f32, exact_in=f32, edit=None, depth=260):
    """A model, and its table. With `edit`, the matmul has its own copy, and that may change both."""
    table = np.random.default_rng(0).standard_normal((ROWS, depth), f32).astype(exact_in).astype(dtype)
    own = {"t": table.T.copy()} if edit else {}
    if edit:
        edit(table, own["t"])
    nodes = f"rows = Gather(w, i) {'' if edit else 't = Transpose(w)'} c = Cast<to=1>(t) y = MatMul(x, c)"
    return parse(f"{HEAD.format(depth)} {{ {nodes} }}", w=table, **own), table


def blocks(bits=4, has_zeros=False, dtype=f32, accuracy=0):
    random, depth, block = np.random.default_rng(0), 4096 // bits, 256
    levels = random.integers(0, 1 << bits, (ROWS, depth // block, block), np.uint8)
    zeros = random.integers(0, 1 << bits, levels.shape[:2]) if has_zeros else np.array(1 << bits - 1)
    constants = {"s": random.normal(size=levels.shape[:2]).astype(dtype)}
    constants |= {"z": packed(zeros, bits)} if has_zeros else {}
    form, rest = f"bits={bits}, block_size={block}", ", ".join(constants)
    nodes = f"""t = Reshape(w, shape) rows = com.microsoft.GatherBlockQuantized<{form}>(t, i, {rest})
        y = com.microsoft.MatMulNBits<{form}, K={depth}, N={ROWS}, accuracy_level={accuracy}>(x, w, {rest})"""
    weights = sum(levels[..., field :: 8 // bits] << field * bits for field in range(8 // bits))
    model = parse(f"{HEAD.format(depth)} {{ {nodes} }}", w=weights, shape=np.array([ROWS, -1]), **constants)
    table = (levels - zeros[..., None].astype(f32)) * constants["s"][..., None].astype(f32)
    return model, table.reshape(ROWS, depth)


def feeds_for(table):
    return {"i": INDICES, "x": np.random.default_rng(1).standard_normal((3, table.shape[1]), f32)}


def check(loaded, table):
    feeds = feeds_for(table)
    rows, y = loaded.run(feeds).values()
    assert rows.tobytes() == table[INDICES].astype(rows.dtype).tobytes()
    assert error(y, feeds["x"] @ table.T.astype(f32)) < 0.02


# Each with the bytes of one copy
TIED = {
    "4 bits": (lambda: blocks(4, accuracy=4), ROWS * 528),
    "float32": (floats, ROWS * 1040),
    "2 bits, zero points": (lambda: blocks(2, True), ROWS * 576),
    "exact in bfloat16": (lambda: floats(f32, ml_dtypes.bfloat16), ROWS * 520),
    "4 bits, zero points, half scales": (lambda: blocks(4, True, np.float16, 4), ROWS * 544),
    "8 bits": (lambda: blocks(8), ROWS * 520),
    "8 bits, zero points": (lambda: blocks(8, True), ROWS * 528),
    "float16": (lambda: floats(np.float16), ROWS * 520),
    "two initializers": (lambda: floats(edit=lambda *_: None), ROWS * 1040),
}


@pytest.mark.sweep
@pytest.mark.parametrize("form", TIED)
@pytest.mark.parametrize("target", runnable_targets()[::2], ids=name_of_target)
def test_a_tied_table_is_stored_once(form, target):
    make, size = TIED[form]
    model, table = make()
    if form == "float16" and not target.converts_float16:
        size *= 2  # its one copy is in float32
    with guarded_memory(), load_for(model, [target], 2) as loaded:
        assert size <= loaded.summary().weight_bytes < size * 1.017  # with the last panel's padding
        check(loaded, table)


@pytest.mark.sweep
@pytest.mark.parametrize(("form", "lookup"), [*((x, "opencl") for x in list(TIED)[:5]), ("float32", "cpu")])
def test_on_opencl(form, lookup, opencl):
    make, size = TIED[form]
    model, table = make()
    next(node for node in model.graph.node if "Gather" in node.op_type).name = "embed"
    with stolon.load(model, device=opencl, placement={"embed": lookup}) as loaded:
        assert loaded.summary().weight_bytes < size * 1.017
        check(loaded, table)


@pytest.mark.sweep
@pytest.mark.parametrize("form", list(TIED)[1:] + list(TIED)[:1])
def test_a_limit_reads_only_the_panels_of_the_rows(form):
    model, table = TIED[form][0]()
    with stolon.load(model, threads=2, memory_limit="768KiB") as loaded:
        check(loaded, table)


@pytest.mark.sweep
@pytest.mark.parametrize("form", list(TIED)[:5])
def test_a_limit_on_opencl_reads_only_the_panels_of_the_rows(form, opencl):
    model, table = TIED[form][0]()
    with stolon.load(model, device=opencl, memory_limit="768KiB") as loaded:
        check(loaded, table)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"memory_limit": "768KiB"}, {"device": "opencl"}], ids=str)
def test_an_index_out_of_range_is_reported(options, opencl):
    model, table = floats()
    model.graph.node[0].name = "embed"
    with stolon.load(model, threads=2, **options) as loaded:
        for index in (ROWS, -ROWS - 1, 1 << 62):  # the first lies in the padding
            with pytest.raises(stolon.StolonError, match=rf"(?s)embed.*{ROWS}"):
                loaded.run(feeds_for(table) | {"i": np.array([[3, index]])})
        check(loaded, table)


@pytest.mark.sweep
@pytest.mark.parametrize(("ours", "theirs"), [(1, 1.0000001), (-0.0, 0.0), (1e-40, 1e-40)])
def test_a_table_that_the_panels_would_change_keeps_its_copy(ours, theirs):
    def edit(table, matrix):
        table[-1, -1], matrix[-1, -1] = ours, theirs

    model, table = floats(edit=edit)
    with stolon.load(model) as loaded:
        check(loaded, table)


@pytest.mark.sweep
@pytest.mark.parametrize("trainable", ["gain", "w"])
def test_training_through_a_tied_table(trainable):
    table, gain = floats()[1], np.ones(260, f32)
    nodes = "rows = Gather(w, i) h = Mul(rows, gain) t = Transpose(w) y = MatMul(h, t)"
    model = parse(f"g (int64[n] i) => (float[n, {ROWS}] y) {{ {nodes} }}", w=table, gain=gain)
    with stolon.Trainer(model, loss="mse", trainable=[trainable]) as trainer:
        found = trainer.gradients({"i": INDICES[1], "target": np.zeros((6, ROWS), f32)})[trainable]
    rows = table[INDICES[1]].astype(np.float64)
    slopes = 2 * rows @ table.T / (6 * ROWS)
    expected = {"gain": (slopes @ table * rows).sum(0), "w": slopes.T @ rows}
    np.add.at(expected["w"], INDICES[1], slopes @ table)
    assert error(found, expected[trainable]) < 1e-5


@pytest.mark.sweep
@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.GatherBlockQuantized<block_size=64>(w, i, s, z)",
        "t = DequantizeLinear<block_size=64>(w, s, z) y = Gather(t, i)",
    ],
)
@pytest.mark.parametrize(
    ("dtype", "low", "bits"), [("int4", -8, 4), ("uint4", 0, 4), ("int2", -2, 2), ("uint2", 0, 2)]
)
def test_a_table_of_narrow_integers_stays_packed(nodes, dtype, low, bits):
    random, dtype = np.random.default_rng(0), getattr(ml_dtypes, dtype)
    levels, zeros = (random.integers(low, low + (1 << bits), (ROWS, 2, n)) for n in (64, 1))
    scales = random.standard_normal((ROWS, 2), f32)
    constants = {"w": levels.reshape(ROWS, -1).astype(dtype), "s": scales, "z": zeros[..., 0].astype(dtype)}
    model = parse(f"g (int64[batch, n] i) => (y) {{ {nodes} }}", opset=25, **constants)
    with stolon.load(model) as loaded:
        assert loaded.summary().weight_bytes < ROWS * (16 * bits + 11)
        assert not loaded.summary().host_ops
        y = loaded.run({"i": INDICES})["y"]
    assert np.array_equal(y, ((levels - zeros).astype(f32) * scales[..., None]).reshape(ROWS, -1)[INDICES])
