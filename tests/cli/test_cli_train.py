"""`stolon train`, on a linear model."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import stolon
from stolon.cli.app import main
from stolon.cli.training.dataset import array_batches
from stolon.core.ports import Port
from tests.helpers.cli import invoke

GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
linear (float[ROWS, 2] x) => (float[ROWS, 2] y, float cost)
<float[2, 2] w = {0.1, -0.2, 0.3, 0.1}, float[2] b = {0.5, 0}>
{
    y = Gemm(x, w, b)
    cost = ReduceSumSquare <keepdims = 0> (y)
}
"""
X = np.random.default_rng(0).standard_normal((22, 2), np.float32)
LABELS = (X[:, 0] > X[:, 1]).astype(np.int64)


def save_model(rows="batch"):
    onnx.save(onnx.parser.parse_model(GRAPH.replace("ROWS", str(rows))), "model.onnx")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model()
    np.savez("data.npz", x=X, target=LABELS)


@pytest.fixture
def train(capfd):
    def command(flags="", status=0):
        with pytest.raises(SystemExit) as exited:
            main(["train", "model.onnx", "data.npz", "-o", "tuned.onnx", "--threads", "1", *flags.split()])
        printed = capfd.readouterr()
        assert exited.value.code == status, printed.err
        return printed

    return command


def tuned():
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load("tuned.onnx").graph.initializer}


def flat(weights):
    return np.concatenate([weights["w"].ravel(), weights["b"]])


def test_training_lowers_the_loss_and_saves_a_model_that_learnt(train):
    lines = train("--epochs 30 --batch-size 8 --lr 0.1").out.splitlines()
    assert [line.split(":")[0] for line in lines] == [f"epoch {n}" for n in range(1, 31)]
    assert float(lines[-1].split()[-1]) < float(lines[0].split()[-1]) / 3
    with stolon.load("tuned.onnx") as model:
        assert np.mean(model.run({"x": X})["y"].argmax(axis=1) == LABELS) > 0.9


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {"optimizer": stolon.AdamW()}),
        ("--optimizer adam --lr 0.1 --weight-decay 3", {"optimizer": stolon.Adam(0.1, weight_decay=3)}),
        (
            "--optimizer sgd --momentum 0.5 --weight-decay 1 --lr 0.1 --clip-norm 0.1 --accumulate 2",
            {"optimizer": stolon.SGD(0.1, 0.5, weight_decay=1), "clip_norm": 0.1, "accumulate": 2},
        ),
        ("--trainable b", {"trainable": "b"}),
        ("--loss mse --target wanted", {"loss": "mse", "target": "wanted"}),
        ("--loss none --loss-output cost", {"loss": None, "output": "cost"}),
    ],
)
def test_flags_are_the_trainers_options(train, flags, options):
    np.savez("data.npz", **(data := {"x": X, "target": LABELS, "wanted": -X.astype(np.float64)}))
    start = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load("model.onnx").graph.initializer}
    assert "ignoring the arrays" in train(f"--epochs 4 {flags}").err
    with stolon.Trainer("model.onnx", threads=1, **options) as trainer:
        trainer.fit([{port.name: data[port.name] for port in trainer.inputs}], 4, progress=False)
        assert_array_equal(flat(tuned()), flat(start | trainer.weights()))


@pytest.mark.parametrize(
    "store",
    [
        np.asfortranarray,
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        lambda array: array.astype(np.float64),
        lambda array: array.astype(np.int32)[:, None] if array is LABELS else array,
    ],
    ids=["fortran", "big-endian", "float64", "int32-column"],
)
def test_ordinary_files_train_alike(train, store):
    train("--batch-size 8")
    expected = flat(tuned())
    np.savez_compressed("data.npz", x=store(X), target=store(LABELS))
    train("--batch-size 8")
    assert_array_equal(flat(tuned()), expected)


def test_the_seed_decides_the_result(train):
    results = [train(f"--batch-size 4 --seed {seed}") and flat(tuned()) for seed in (1, 1, 2)]
    assert_array_equal(results[0], results[1])
    assert not np.array_equal(results[0], results[2])


def test_every_epoch_has_each_row_once_in_another_order(tmp_path):
    rows = np.arange(22)
    data = {"x": rows, "target": -rows, "rate": np.array(8), "scales": np.arange(3)}
    np.savez(tmp_path / "data.npz", **data)
    ports = [Port(name, x.dtype, (3,) if name == "scales" else None) for name, x in data.items()]
    batches = array_batches(tmp_path / "data.npz", ports, "target", 8, seed=0)
    first, second = list(batches), list(batches)
    assert [len(batch["x"]) for batch in first] == [8, 8, 6]
    for batch in first + second:
        assert_array_equal(batch["target"], -batch["x"])
        assert (batch["rate"], list(batch["scales"])) == (8, [0, 1, 2])
    orders = [[row for batch in epoch for row in batch["x"]] for epoch in (first, second)]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(rows)


def test_a_fixed_batch_size_is_the_default_and_the_only_choice(train):
    save_model(rows=4)
    printed = train().err
    assert "each epoch leaves out 2" in printed
    assert "5/5" in printed
    assert "takes exactly 4 rows at a time" in train("--batch-size 8", status=1).err
    np.savez("data.npz", x=X[:4], target=LABELS)
    assert "22 rows, but none of the inputs" in train("--batch-size 4", status=1).err


def test_a_resumed_run_ends_where_an_unbroken_one_does(train):
    train("--batch-size 8 --epochs 4")
    unbroken = flat(tuned())
    train("--batch-size 8 --epochs 2 --checkpoints saved --checkpoint-every 2")
    printed = train("--batch-size 8 --epochs 4 --checkpoints saved --tensorboard logs")
    assert "resumed after step 6" in printed.err
    assert printed.out.startswith("epoch 3: ")
    assert_array_equal(flat(tuned()), unbroken)
    assert list(Path("logs").rglob("events.*"))


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        ({"x": X, "y": LABELS}, "", "has no array 'target'"),
        ({"x": X, "target": LABELS[:5]}, "", "their rows are {'x': 22, 'target': 5}"),
        ({"x": X[:0], "target": LABELS[:0]}, "", "no rows"),
        ({"x": X.astype(str), "target": LABELS}, "", "must be float32"),
        ({"x": X[:, :1], "target": LABELS}, "", "'x'"),
        ({"x": X, "target": LABELS.astype(str)}, "", "'target'"),
        ({"x": X, "target": LABELS + 0.5}, "", "fractions"),
        ({"x": X, "target": LABELS + 1}, "", "out of range for an axis of size 2"),
        ({"x": X * np.nan, "target": LABELS}, "", "step 1: the loss is nan"),
        (None, "--trainable nothing", "matches no weight"),
        (None, "--momentum 0.9", "needs --optimizer sgd"),
        (None, "--lr -1", "lr must be"),
        (None, "--accumulate 2", "more steps than the 1"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(train, data, flags, cause):
    if data:
        np.savez("data.npz", **data)
    last_line = train(flags, status=1).err.splitlines()[-1]
    assert last_line.startswith("error: ")
    assert cause in last_line
    assert not Path("tuned.onnx").exists()


@pytest.mark.parametrize(("path", "cause"), [("absent/tuned.onnx", "No such file"), (".", "it is a folder")])
def test_the_destination_is_checked_before_anything_else(train, path, cause):
    Path("model.onnx").unlink()
    assert train(f"-o {path}", status=1).err.startswith(f"error: cannot write {path}: {cause}")


def test_output_is_the_file_to_write_and_never_the_losss(capfd, train):
    assert "--loss-output names the model's output" in train("--output cost", status=1).err
    assert invoke(capfd, "train", "model.onnx", "data.npz", "--output", "other.onnx").status == 0
    assert list(stolon.Trainer("other.onnx").weights()) == list(stolon.Trainer("model.onnx").weights())


def test_the_result_may_replace_the_model_but_not_the_data(train):
    train()
    assert "-o data.npz would overwrite an input" in train("-o data.npz", status=1).err
    train("-o model.onnx")
    assert Path("model.onnx").read_bytes() == Path("tuned.onnx").read_bytes()


def test_an_unused_array_is_not_read(train):
    np.savez("data.npz", x=X, target=LABELS, notes=np.array([{"pickled": True}]))
    assert "ignoring the arrays ['notes']" in train().err
