"""What each rank does for test_data_parallel.py. One `mpiexec` runs them all, and each rank reports."""

import io
import json
import os
import signal
import sys
import time
import traceback
import zlib
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import stolon
from stolon.cli.app import main as command_line
from stolon.train.parallel import buckets

RANK = int(os.environ.get("PMI_RANK", "0"))
SCENARIOS = {}
SGD = stolon.SGD(0.1, momentum=0.9)


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    return model


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(seed=0):
    """`b` and `c` have one gradient between them."""
    text = "g (float[N,4] x) => (float[N,3] y) { p = MatMul(x, w)  q = Add(p, b)  y = Add(q, c) }"
    return parse(text, w=normal(seed, 4, 3), b=normal(seed + 1, 3), c=normal(seed + 2, 3))


def batch(seed, rows=4):
    return {"x": normal(seed, rows, 4), "target": np.random.default_rng(seed).integers(0, 3, rows)}


def join(*parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def together(model=None, loss="cross_entropy", **options):
    return stolon.Trainer(
        model or dense(), loss, **{"optimizer": SGD, "threads": 1} | options, distributed=True
    )


def alone(model=None, loss="cross_entropy", **options):
    return stolon.Trainer(model or dense(), loss, SGD, threads=1, **options)


def digest(trainer):
    return zlib.crc32(b"".join(weight.tobytes() for weight in trainer.weights().values()))


def assert_alike(actual, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, atol=1e-5, rtol=0, err_msg=name)


def follow(group, one, steps):
    for parts in steps:
        assert group.step(parts[RANK]) == pytest.approx(one.step(join(*parts)), rel=1e-5)
    assert_alike(group.weights(), one.weights())
    return digest(group)


@scenario
def adapters_groups_and_a_loss_function(_):
    def loss(outputs, given):
        return np.mean((outputs["y"] - given["target"][:, None]) ** 2)

    optimizer = stolon.SGD(0.1, groups=[{"params": "*lora_A*", "lr": 0.3, "momentum": 0.5}])
    options = {"optimizer": optimizer, "lora": stolon.LoRA(rank=2), "trainable": "b", "threads": 1}
    group, one = together(loss=loss, **options), stolon.Trainer(dense(), loss, **options)
    return follow(group, one, [[batch(i, 2 + i), batch(10 + i, 7 - i)] for i in range(3)])


@scenario
def class_weights_and_validation(_):
    loss, parts, heard = stolon.CrossEntropy([1, 5, 2], 0.1), [batch(0, 3), batch(1, 6)], []
    follow(group := together(loss=loss), alone(loss=loss), [parts])
    listener = stolon.Callback()
    listener.on_validation = lambda _, scores: heard.append(scores)
    group.fit(parts[RANK:], 2, validation=[parts[RANK]], callbacks=[listener], progress=False)
    assert heard[1:] == [pytest.approx(group.evaluate(parts))]
    return heard


@scenario
def unequal_batches_and_ignored_targets(_):
    steps = [[batch(i, 2 + i), batch(10 + i, 7 - i)] for i in range(4)]
    steps[0][1]["target"][:3] = steps[1][0]["target"][:] = -100
    options = {"clip_norm": 0.3, "accumulate": 2}
    group, one = together(dense(seed=RANK), **options), alone(**options)
    assert (group.rank, group.ranks) == (RANK, 2)
    assert_alike(group.gradients(steps[0][RANK]), one.gradients(steps[0][RANK]))
    return follow(group, one, steps), group.gradient_norm


@scenario
def running_statistics_are_those_of_the_joined_batches(folder):
    """Also once a rank has run out of batches, and after a resume."""
    text = """g (float[N,4] x) => (float[N,4] y) {
        y, m, v = BatchNormalization<training_mode = 1, momentum = 0.5>(x, gain, shift, mean, variance) }"""

    def model(seed):
        return parse(
            text, gain=normal(0, 4), shift=normal(1, 4), mean=normal(seed, 4), variance=normal(2, 4) ** 2
        )

    shares = [[batch(i, 3 + i) for i in range(3)], [batch(10 + i, 6) for i in range(2)]]
    options = {"resume": folder, "progress": False}
    together(model(RANK)).fit(shares[RANK], callbacks=[stolon.Checkpoint(folder), lambda *_: True], **options)
    (group := together(model(RANK))).fit(shares[RANK], **options)
    one = alone(model(0))
    for step in range(3):
        one.step(join(*(share[step] for share in shares if step < len(share))))
    actual, expected = (trainer._open().snapshot().arrays["statistics"] for trainer in (group, one))
    assert_alike(actual, expected)
    return [x.tolist() for x in actual.values()]


@scenario
def a_checkpoint_of_version_1_settles_the_weights_on_every_rank(_):
    """This one is of a single process, so all refuse it, and go on as they were."""
    released = Path(__file__).with_name("checkpoints_version_1")
    group = together(released / "model.onnx", optimizer=stolon.AdamW(), accumulate=2)
    with pytest.raises(stolon.StolonError, match="the number of ranks was 1"):
        group.fit([batch(RANK)], resume=released, progress=False)
    return group.fit([batch(RANK)] * 2, progress=False), digest(group)


@scenario
def losses_of_every_kind(_):
    steps = [[{"x": normal(n, n, 4), "target": normal(n + 1, n, 3)} for n in (2, 5)]] * 2
    digests = [follow(together(loss="mse"), alone(loss="mse"), steps)]
    steps = [[{"x": part["x"]} for part in parts] for parts in steps]
    for output, last in [("float[N,3] y", "Mul(p, p)"), ("float y", "ReduceMean<keepdims = 0>(p)")]:
        model = parse(f"g (float[N,4] x) => ({output}) {{ p = MatMul(x, w)  y = {last} }}", w=normal(0, 4, 3))
        group, one = together(model, None), alone(model, None)
        assert_alike(group.gradients(steps[0][RANK]), one.gradients(steps[0][RANK]))
        digests.append(follow(group, one, steps))
    return digests


@scenario
def a_loss_whose_size_depends_on_the_data(_):
    text = """g (float[N,4] x) => (float[M] y) {
        p = MatMul(x, w)  flat = Reshape(p, all)
        keep = Greater(flat, zero)  kept = Compress(flat, keep)  y = Mul(kept, kept) }"""
    model = parse(text, w=normal(0, 4, 3), all=np.array([-1]), zero=np.float32(0))
    steps = [[{"x": normal(i, 1 + i, 4)}, {"x": normal(9 + i, 4 - i, 4)}] for i in range(3)]
    return follow(together(model, None), alone(model, None), steps)


@scenario
def sums_overlap_the_backward_pass(folder):
    """Under a memory limit too. The step is long enough for the driver to come back several times."""
    layers = "  ".join(f"p{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(p{i})" for i in range(6))
    weights = {f"w{i}": normal(i, 256, 256) / 16 for i in range(6)}
    model = parse(f"g (float[N,256] h0) => (float[N,256] h6) {{ {layers} }}", **weights)
    parts = [{"h0": normal(n, n, 256), "target": np.arange(n) % 256} for n in (8000, 6000)]
    (one := alone(model)).step(join(*parts))
    needs = (group := together(model)).summary({"h0": (8000, 256), "target": (8000,)})
    limited = together(model, memory_limit=needs.weight_bytes + needs.workspace_bytes * 3 // 4)
    for trainer in (group, limited):
        with stolon.profile(folder.with_suffix(f".{RANK}.trace")) as trace:
            trainer.step(parts[RANK])
        assert_alike(trainer.weights(), one.weights())
        starts = [x["ts"] for x in trace.events if x.get("cat") == "reduce"]
        kernels = [x["ts"] for x in trace.events if x.get("cat") == "kernel" and x["ts"] < max(starts)]
        assert min(starts) < max(kernels)
    return digest(group), digest(limited)


@scenario
def on_a_gpu(_):
    try:
        stolon.device("opencl")
    except stolon.DeviceError:
        return "skip"
    group = together(dense(seed=RANK), device="opencl")
    return follow(group, alone(), [[batch(i, 2), batch(5 + i, 3)] for i in range(2)])


@scenario
def random_operators_differ(_):
    text = "g (float[N] x) => (float[N] y) { p = Mul(x, w)  y = Dropout(p, ratio, on) }"
    model = parse(text, w=np.ones(64, np.float32), ratio=np.float32(0.5), on=np.array(True))
    (group := together(model, None)).step({"x": np.ones(64, np.float32)})
    assert len(np.unique(group.weights()["w"])) == 3  # kept by neither, one, or both
    return digest(group)


def data(rank):
    return [batch(10 * rank + i) for i in range(2 + 2 * rank)]


@scenario
def unequal_data_finishes_together(_):
    (group := together()), (one := alone())
    losses = group.fit(data(RANK), 2, progress=False)
    joined = [join(*data(0)[i : i + 1], data(1)[i]) for i in range(4)]
    assert losses == pytest.approx(one.fit(joined, 2, progress=False), rel=1e-5)
    assert_alike(group.weights(), one.weights())
    assert len(group.fit(data(0) if RANK else [], 2, progress=False)) == 4
    return losses, digest(group)


@scenario
def a_stop_and_a_resume(folder):
    (unbroken := together(accumulate=2)).fit(data(RANK), 3, progress=False)
    for last in (1, 3, 4, 7, None):
        group = together(accumulate=2)
        callbacks = [
            stolon.Checkpoint(folder / "saved"),
            lambda x, _, last=last: RANK == 1 and x.steps == last,
        ]
        group.fit(data(RANK), 3, resume=folder / "saved", callbacks=callbacks, progress=False)
        assert group.steps == (last or 12)
    assert digest(group) == digest(unbroken)
    with pytest.raises(stolon.InputError, match="number of ranks was 2"):
        alone(accumulate=2).fit([], resume=folder / "saved", progress=False)
    return digest(group)


@scenario
def only_the_first_rank_writes(folder):
    own, group = folder / str(RANK), together()
    group.fit(data(RANK), callbacks=[stolon.Checkpoint(own / "saved"), stolon.TensorBoard(own / "logs")])
    group.export(own / "tuned.onnx")
    assert sorted(x.name for x in own.glob("*")) == ([] if RANK else ["logs", "saved", "tuned.onnx"])


@scenario
def a_failure_reaches_all(_):
    def source():
        yield batch(0)
        assert RANK == 0, "the disk is gone"
        yield batch(1)

    def callback(trainer, _):
        assert RANK == 1, "enough"

    group, good = together(), batch(0)
    with pytest.raises((AssertionError, stolon.StolonError)[1 - RANK], match="the disk is gone"):
        group.fit(source(), progress=False)
    with pytest.raises((AssertionError, stolon.StolonError)[RANK], match="enough"):
        group.fit([good] * 3, callbacks=[callback], progress=False)
    before = digest(group)
    for bad, message in [
        ({"target": good["target"]}, "'x'"),
        (good | {"target": np.full(4, 7)}, "out of range"),
        (good | {"x": np.full((4, 4), np.nan, np.float32)}, "the loss is nan"),
    ]:
        with pytest.raises(stolon.StolonError, match=message):
            group.step(bad if RANK else good)
    with pytest.raises(stolon.StolonError, match="the loss is nan"):
        group.step(good | {"target": np.full(4, -100)})
    assert digest(group) == before
    return group.step(good), digest(group)


@scenario
def ranks_must_agree(_):
    with pytest.raises(stolon.StolonError, match=r"same clip_norm, but rank 0 has 1.0, and rank 1 has 2.0"):
        together(clip_norm=1 + RANK)
    with pytest.raises(stolon.StolonError, match="same model"):
        together(dense(seed=RANK), trainable="w")
    with pytest.raises(stolon.StolonError, match="accumulate must be"):
        together(accumulate=RANK)
    with pytest.raises(stolon.StolonError, match="same learning rate"):
        together(optimizer=stolon.SGD(0.1 + RANK)).step(batch(0))
    group = together()
    with pytest.raises(stolon.StolonError, match="same epochs"):
        group.fit([], 1 + RANK)
    with pytest.raises(stolon.StolonError, match="must make the same calls"):
        group.step(batch(0)) if RANK else group.fit([])


@scenario
def the_command(folder):
    own = folder / str(RANK)
    own.mkdir(parents=True)
    onnx.save(dense(), own / "m.onnx")
    np.savez(own / "d.npz", **batch(0, 19))
    for name, more in [("two", "--batch-size 4 --distributed"), ("one", "--batch-size 8")]:
        arguments = f"train {own}/m.onnx {own}/d.npz -o {own}/{name}.onnx --epochs 2 --threads 1 {more}"
        with pytest.raises(SystemExit, match="0"), redirect_stderr(io.StringIO()):  # gforker dislikes bars
            command_line([*arguments.split(), "--optimizer", "sgd", "--lr", "0.1", "--momentum", "0.9"])
    assert (own / "two.onnx").exists() == (RANK == 0)
    if RANK == 0:
        assert_alike(*(alone(own / f"{name}.onnx").weights() for name in ("two", "one")))


@scenario
def nothing_listens(_):
    together()
    own = {link.readlink().name for link in Path("/proc/self/fd").iterdir() if link.exists()}
    for table in filter(Path.exists, [Path("/proc/net/tcp"), Path("/proc/net/tcp6")]):
        assert not own & {f"socket:[{line.split()[9]}]" for line in table.read_text().splitlines()[1:]}


def three_ranks(folder):
    """Data of three lengths, a stop in the middle of an epoch, a resume, and a failure on the last rank."""
    own, one = data(RANK), alone()
    joined = [join(*(part for rank in range(3) for part in data(rank)[i : i + 1])) for i in range(6)]
    expected, saver = one.fit(joined, 2, progress=False), stolon.Checkpoint(folder / "saved")
    stop = [saver, lambda trainer, _: trainer.steps == 3]
    losses = together(dense(seed=RANK)).fit(own, 2, callbacks=stop, progress=False)
    losses += (group := together()).fit(own, 2, resume=folder / "saved", progress=False)
    assert (group.rank, group.ranks) == (RANK, 3)
    assert losses == pytest.approx(expected, rel=1e-5)
    assert_alike(group.weights(), one.weights())
    with pytest.raises(stolon.StolonError, match="'x'"):
        group.step({"target": own[0]["target"]} if RANK == 2 else own[0])
    (folder / f"{RANK}.json").write_text(json.dumps([losses, group.step(own[0]), digest(group)]))


def end_rank_1(how):
    group = together()
    if RANK == 0 and how == "raise, with rank 0 busy":
        time.sleep(600)
    if RANK == 0:
        group.step(batch(0))
    elif how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how != "exit":
        raise KeyError("a slip in the script")


def run_all(folder):
    buckets.BUCKET_BYTES = 1 << 16
    for name, function in SCENARIOS.items():
        try:
            report = {"result": function(folder / name)}
        except BaseException:
            report = {"error": traceback.format_exc()}
        (folder / f"{name}.{RANK}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["all", folder]:
            run_all(Path(folder))
        case ["three", folder]:
            three_ranks(Path(folder))
        case [how]:
            end_rank_1(how)
