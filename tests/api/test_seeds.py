"""A seeded random operator goes through one sequence, however the model is compiled and run."""

import numpy as np
import onnx
import pytest

import stolon
from stolon.frontend import subgraph
from tests.helpers.models import parse, run_onnxruntime
from tests.helpers.stages import kill, staged

f32 = np.float32
WEIGHT = np.eye(32, dtype=f32)
FUNCTION = (
    '<domain: "my", opset_import: ["" : 21]> Noise () => (r) { r = RandomUniform<shape=[4], seed=7.0>() }'
)


def with_function(text, **weights):
    model = parse(text, **weights)
    model.opset_import.add(domain="my", version=1)
    model.functions.append(onnx.parser.parse_function(FUNCTION))
    return model


# Every output holds rows of four draws. The products give stages something to share out.
EVERYWHERE = with_function(
    """g (float[N,32] x, float[M,32] z, int64 turns, float[T] line)
    => (float[N,32] y, float[4] plain, float[4] call, float[?,4] looped, float[?,?,4] nested,
        float[4] branched, float[4] call2) {
        plain = RandomUniform<shape=[4], seed=7.0>()
        call = my.Noise()
        a = MatMul(x, w)
        looped = Loop(turns, "") <body = b (int64 i, bool go) => (bool on, float[4] r) {
            on = Identity(go) r = RandomNormal<shape=[4], seed=7.0>() }>
        nested = Loop(three, "") <body = b (int64 i, bool go) => (bool on, float[?,4] rows) {
            on = Identity(go)
            rows = Scan(line) <num_scan_inputs=1, body = c (float e) => (float[4] r) { r = my.Noise() }> }>
        total = ReduceSum<keepdims=0>(a) some = Cast<to=9>(total)
        branched = If(some) <then_branch = t () => (float[4] r) { r = RandomUniform<shape=[4], seed=8.0>() },
                             else_branch = e () => (float[4] s) { s = Identity(plain) }>
        s = Add(a, z) y = MatMul(s, w)
        call2 = my.Noise() }""",
    w=WEIGHT,
    three=np.int64(3),
)


def feeds(rows=2):
    return {"x": np.ones((2, 32), f32), "z": np.ones((rows, 32), f32), "turns": 3, "line": np.zeros(2, f32)}


def draws(results):
    return np.concatenate([x.reshape(-1, 4) for name, x in results.items() if name != "y"])


def sequence_of(model, runs=3):
    return np.stack([draws(model.run(feeds())) for _ in range(runs)])


@pytest.fixture(scope="module")
def sequence():
    with stolon.load(EVERYWHERE) as model:
        return sequence_of(model)


def test_every_run_turn_and_call_draws_anew(sequence):
    assert sequence.shape == (3, 13, 4)
    assert len(np.unique(sequence)) == sequence.size


@pytest.mark.parametrize(
    "node",
    [
        "y = RandomNormal<shape=[1,64], seed=1.0>()",
        "y = RandomUniform<shape=[1,64], seed=0.0>()",
        "y = RandomNormalLike<seed=0.5>(x)",
        "y = RandomUniformLike<seed=-1.0>(x)",
        "y = Bernoulli<seed=1.0>(x)",
        "y = Multinomial<sample_size=64, seed=1.0>(x)",
        "y = Dropout<seed=1>(x, half, on)",
    ],
)
def test_each_operator_moves_on_and_starts_again_with_a_load(node):
    model = parse(f"g (float[1,64] x) => (y) {{ {node} }}", half=f32(0.5), on=True)
    first, second = (
        [loaded.run({"x": np.full((1, 64), 0.5, f32)})["y"].tobytes() for _ in range(3)]
        for loaded in (stolon.load(model), stolon.load(model))
    )
    assert first == second
    assert len(set(first)) == 3


def test_nodes_with_one_seed_draw_alike_as_in_onnxruntime():
    nodes = " ".join(
        f"{y} = RandomUniform<shape=[4], seed={seed}>()"
        for y, seed in zip("abc", (1.0, 1.0, 2.0), strict=True)
    )
    model = parse(f"g () => (float[4] a, float[4] b, float[4] c) {{ {nodes} }}")
    with stolon.load(model) as loaded:
        for a, b, c in (run_onnxruntime(model, {}), loaded.run({}).values(), loaded.run({}).values()):
            assert (a == b).all()
            assert (a != c).all()


@pytest.mark.parametrize("options", [{"threads": 1}, {"memory_limit": "8MiB"}])
def test_options_change_nothing(sequence, options):
    with stolon.load(EVERYWHERE, **options) as model:
        np.testing.assert_array_equal(sequence_of(model), sequence)


def test_a_gpu_changes_nothing(sequence, opencl):
    with stolon.load(EVERYWHERE, device=opencl) as model:
        np.testing.assert_array_equal(sequence_of(model), sequence)


def test_unrolling_changes_nothing(sequence, monkeypatch, tmp_path):
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path))
    known = onnx.ModelProto.FromString(EVERYWHERE.SerializeToString())
    known.graph.input[3].type.tensor_type.shape.dim[0].dim_value = 2
    with stolon.load(known) as model:
        np.testing.assert_array_equal(sequence_of(model), sequence)
    monkeypatch.setattr(subgraph, "MOST_UNROLLED_TRIPS", 0)
    with stolon.load(EVERYWHERE) as model:
        np.testing.assert_array_equal(sequence_of(model), sequence)


def test_a_run_that_starts_over_in_another_variant_counts_once():
    model = parse(
        """g (float[N] x, float[1] shift) => (float[K] y, float[4] r) {
            r = RandomUniform<shape=[4], seed=1.0>()
            positive = Greater(x, shift) kept = Compress(x, positive) y = Add(kept, x) }""",
        shift=f32([0]),
    )
    usual, unusual = {"x": f32([1, 2, 3])}, {"x": f32([1, -2, -3])}
    steady, changing = stolon.load(model), stolon.load(model)
    for given in (usual, unusual, usual | {"shift": f32([2])}, usual):
        np.testing.assert_array_equal(changing.run(given)["r"], steady.run(usual)["r"])
    assert (changing.run(usual)["r"] != stolon.load(model).run(usual)["r"]).all()


def test_run_submit_and_map_share_the_sequence(sequence):
    with stolon.load(EVERYWHERE) as model:
        model.summary({"x": (2, 32)})
        batches = model.map([feeds()] * 8, prefetch=4)
        first = next(batches)
        batches.close()  # what it fetched ahead never ran
        results = [first, model.submit(feeds()).result(), model.run(feeds(rows=1))]
    np.testing.assert_array_equal([*map(draws, results)], sequence)


def test_stages_keep_the_sequence_through_a_restart(sequence):
    with staged(EVERYWHERE) as (model, pids):
        assert [port.name for port in model.inputs] == list(feeds())
        assert model.summary({"x": (2, 32)}).output_shapes["plain"] == (4,)
        results = list(model.map([feeds()] * 2))
        kill(pids()[1])
        results.append(model.run(feeds()))
    np.testing.assert_array_equal([*map(draws, results)], sequence)


def noisy_losses(noise, seed=5, steps=2):
    """The loss of each step is the mean of what `noise` makes."""
    text = f"g (float[1] x, int64 turns) => (y) {{ {noise} p = Mul(x, w) y = Add(p, noise) }}"
    model = with_function(text, w=f32([1]), two=np.int64(2))
    trainer = stolon.Trainer(model, None, trainable=["w"], seed=seed)
    return [trainer.step({"x": f32([0]), "turns": 2}) for _ in range(steps)]


def in_loop(trips, node):
    body = f"b (int64 i, bool go) => (bool on, float[4] r) {{ on = Identity(go) r = {node} }}"
    return f'noise = Loop({trips}, "") <body = {body}>'


@pytest.mark.parametrize("attributes", ["", ", seed=1.0"])
def test_training_seeds_the_bodies_of_loops_too(attributes):
    noise = in_loop("turns", f"RandomUniform<shape=[4]{attributes}>()")
    losses = noisy_losses(noise)
    assert losses == noisy_losses(noise)
    assert len({*losses, *noisy_losses(noise, seed=6)}) == 4


def test_a_seeded_dropout_drops_others_in_each_step_and_turn():
    dropout = "Dropout<seed=1>(line, half, training)"
    constants = """line = Constant<value_floats=[1.0, 2.0, 4.0, 8.0]>() half = Constant<value_float=0.5>()
        training = Constant<value=bool{1}>()"""
    for trips in ("two", "turns"):
        noise = f"""{constants} {in_loop(trips, dropout).replace("noise", "rows")}
            scale = Constant<value=float[2,1]{{1, 16}}>() noise = Mul(rows, scale)"""
        losses = noisy_losses(noise, steps=6)
        assert losses == noisy_losses(noise, steps=6)
        masks = [divmod(round(4 * loss), 16) for loss in losses]  # of the two turns, a bit for each element
        assert len(set(masks)) > 3
        assert any(first != second for first, second in masks)


@pytest.mark.parametrize(
    ("noise", "losses"),
    [
        ("noise = RandomUniform<shape=[4]>()", [0.26696271, 0.42317915]),
        (in_loop("two", "my.Noise()"), [0.3820686, 0.52041733]),
    ],
)
def test_training_draws_what_stored_checkpoints_expect(noise, losses):
    assert noisy_losses(noise) == pytest.approx(losses, rel=1e-6)
