import hashlib
import json
import shutil
import struct
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from benchmarks.stress import resume
from stolon import SGD, Adam, AdamW, Checkpoint, InputError, StolonError
from stolon.train import checkpoint_file
from tests.helpers.models import parse
from tests.helpers.small_run import batches, contents, files_limited_to, fit, model, trainer


def saved_steps(folder):
    return [int(path.stem[5:]) for path in sorted(folder.glob("step-*.safetensors"))]


def assert_same_weights(one, other):
    np.testing.assert_equal(one.weights(), other.weights())


@pytest.mark.parametrize(("sink_size", "steps"), [(1, [4, 8, 12, 13]), (3, [6, 9, 12, 13]), (20, [13])])
def test_it_saves_when_a_multiple_was_crossed_and_at_the_end(tmp_path, sink_size, steps):
    fit(trainer(), 13, Checkpoint(tmp_path / "a/b", every=4, keep=None), sink_size=sink_size)
    assert saved_steps(tmp_path / "a/b") == steps


@pytest.mark.parametrize("optimizer", [SGD(0.1), SGD(0.1, momentum=0.9), Adam(amsgrad=True), AdamW()])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, optimizer, accumulate):
    unbroken, first, second = (trainer(optimizer=optimizer, accumulate=accumulate) for _ in range(3))
    losses = fit(unbroken, 4, epochs=3)
    fit(first, 4, Checkpoint(tmp_path), lambda x, _: x.steps == 5, epochs=3, resume=tmp_path / "none")
    assert fit(second, 4, Checkpoint(tmp_path), epochs=3, resume=tmp_path) == losses[5:]
    assert_same_weights(second, unbroken)
    before = contents(tmp_path)
    third = trainer(optimizer=optimizer, accumulate=accumulate)
    assert fit(third, 4, Checkpoint(tmp_path), epochs=3, resume=tmp_path) == []
    assert contents(tmp_path) == before


@pytest.mark.parametrize("stop_at", [None, 3])
def test_a_second_fit_does_not_skip_by_the_place_of_the_first(tmp_path, stop_at):
    run = trainer()
    fit(run, 3, Checkpoint(tmp_path), lambda x, _: x.steps == stop_at, resume=tmp_path)
    with pytest.raises(InputError, match="already finished a fit at step 3, and would skip 3"):
        fit(run, 5, Checkpoint(tmp_path), resume=tmp_path)
    assert (len(fit(run, 5, Checkpoint(tmp_path))), run.steps) == (5, 8)


def test_a_fit_that_was_stopped_resumes_on_the_same_trainer(tmp_path):
    fit(run := trainer(), 5, Checkpoint(tmp_path), lambda x, _: x.steps == 2)
    assert fit(run, 5, resume=tmp_path) == fit(trainer(), 5)[2:]


def test_fits_with_a_folder_each_resume_one_after_the_other(tmp_path):
    def script(folder, *callbacks):
        run = trainer()
        for name, count in (("first", 3), ("second", 5)):
            fit(run, count, Checkpoint(folder / name), *callbacks, resume=folder / name)
        return run

    assert script(tmp_path / "broken", lambda run, _: run.steps == 5).steps == 5
    assert_same_weights(script(tmp_path / "broken"), script(tmp_path / "unbroken"))


def test_each_skipped_batch_has_its_own_timeout(tmp_path):
    fit(trainer(), 30, Checkpoint(tmp_path))
    slow = (time.sleep(0.05) or batch for batch in batches(31))
    assert len(trainer().fit(slow, resume=tmp_path, timeout=1, progress=False)) == 1


def test_a_run_that_is_killed_ends_with_the_same_weights(tmp_path):
    outcome = resume.compare(tmp_path, kills=3)
    assert (outcome.kills, outcome.is_identical) == (3, True)
    assert outcome.kills_in_a_save
    assert outcome.resumed_at[-1]
    assert not list(tmp_path.glob("broken/.*"))


def test_only_its_own_old_files_are_removed(tmp_path):
    run = trainer()
    fit(run, 2, Checkpoint(tmp_path))
    theirs = {"best.safetensors": contents(tmp_path).popitem()[1], "step-000000001.safetensors": b"mine"}
    for name, content in theirs.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / ".stolon-checkpoint-litter").mkdir()
    fit(run, 6, Checkpoint(tmp_path, every=1, keep=2))
    assert contents(tmp_path).keys() == {*theirs, "step-000000007.safetensors", "step-000000008.safetensors"}
    assert theirs.items() <= contents(tmp_path).items()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("seed", "steps", "found"), [(0, 0, "another run"), (0, 9, "another run"), (1, 0, "another model")]
)
def test_the_folder_of_another_run_is_refused(tmp_path, seed, steps, found):
    fit(trainer(), 5, Checkpoint(tmp_path))
    before, other = contents(tmp_path), trainer(model(seed))
    fit(other, steps)
    with pytest.raises(InputError, match=found):
        fit(other, 9, Checkpoint(tmp_path, every=1))
    assert (other.steps, contents(tmp_path)) == (steps, before)


def test_a_folder_that_is_further_on_is_refused(tmp_path):
    fit(trainer(), 2, Checkpoint(tmp_path / "early"))
    fit(trainer(), 5, Checkpoint(tmp_path / "late"), resume=tmp_path / "early")
    with pytest.raises(InputError, match="a later step"):
        fit(trainer(), 9, Checkpoint(tmp_path / "late"), resume=tmp_path / "early")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source": model(1)}, "another model"),
        ({"trainable": "w"}, "'b' is trained there and not here"),
        ({"optimizer": Adam()}, "optimizer AdamW, and this trainer has Adam"),
        ({"optimizer": AdamW(amsgrad=True)}, "lacks 'peak/b'"),
        ({"accumulate": 2}, "accumulate=1"),
    ],
)
def test_another_setup_is_refused(tmp_path, options, cause):
    fit(trainer(), 2, Checkpoint(tmp_path))
    with pytest.raises(InputError, match=cause):
        fit(other := trainer(**options), 4, resume=tmp_path)
    assert_same_weights(other, trainer(**options))


def test_external_weights_identify_the_model(tmp_path):
    for seed in (0, 1):
        (tmp_path / str(seed)).mkdir()
        onnx.save(
            model(seed),
            tmp_path / f"{seed}/m.onnx",
            save_as_external_data=True,
            size_threshold=0,
            location="d",
        )
    fit(trainer(tmp_path / "0/m.onnx"), 2, Checkpoint(tmp_path))
    assert len(fit(trainer(tmp_path / "0/m.onnx"), 3, resume=tmp_path)) == 1
    with pytest.raises(InputError, match="another model"):
        fit(trainer(tmp_path / "1/m.onnx"), 3, resume=tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-4],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b'"place":"2"', b'"place":"3"'),
        lambda data: data.replace(b'"place"', b'"plaice'),
        lambda data: data.replace(b'"steps"', b'"stops"'),
        lambda data: data.replace(b"[4,3]", b"[3,4]"),
    ],
    ids=["empty", "short", "value", "count", "header", "field", "shape"],
)
def test_a_damaged_file_is_refused_and_changes_nothing(tmp_path, damage):
    fit(trainer(), 2, Checkpoint(tmp_path))
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        fit(other := trainer(), 4, resume=tmp_path)
    assert_same_weights(other, trainer())


def test_a_full_disk_leaves_the_older_ones_and_nothing_else(tmp_path):
    fit(run := trainer(), 2, saver := Checkpoint(tmp_path, keep=1))
    before = contents(tmp_path)
    run.step(batches(1)[0])
    with files_limited_to(100), pytest.raises(StolonError, match=r"cannot write .*step-0+3.*too large"):
        saver.on_end(run)
    assert contents(tmp_path) == before


def test_bad_arguments(tmp_path):
    for options in ({"every": 0}, {"keep": 0}, {"every": 1.5}, {"folder": None}, {"folder": ""}):
        with pytest.raises(InputError, match=next(iter(options))):
            Checkpoint(**{"folder": tmp_path, **options})
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Not a directory"):
        fit(trainer(), 1, Checkpoint(tmp_path / "file"))


def write_as_documented(folder, version):
    """Never change this: it stands for the files that users have."""
    values = {"weights": 1, "velocity": 2, "accumulated": 3}
    tensors = {
        f"{kind}/{name}": (shape, x)
        for kind, x in values.items()
        for name, shape in (("w", [4, 3]), ("b", [3]))
    }
    digest = hashlib.sha256(hashlib.sha256(model().SerializeToString()).hexdigest().encode()).hexdigest()
    metadata = {"model": digest, "optimizer": "SGD", "run": "a" * 32, "accumulate": "2"}
    metadata |= {"steps": "7", "updates": "3", "pending": "1", "seed": "5", "place": "2"}
    write_by_hand(folder, version, metadata, tensors)


def write_by_hand(folder, version, metadata, tensors, dtype="F32"):
    """Nor this. `metadata` is in the documented order, and a tensor is a shape and one value."""
    header, data = {}, b""
    for key, (shape, value) in sorted(tensors.items()):
        raw = struct.pack("<f" if dtype == "F32" else "<d", value) * int(np.prod(shape))
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    crc = zlib.crc32(" ".join(metadata.values()).encode() + data)
    metadata = metadata | {"format": "stolon.checkpoint", "version": version, "crc32": f"{crc:08x}"}
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    (folder / "step-000000007.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_version_1_opens(tmp_path):
    write_as_documented(tmp_path, "1")
    run = trainer(optimizer=SGD(0.1, momentum=0.5), accumulate=2)
    assert (fit(run, 2, resume=tmp_path), run.steps) == ([], 7)
    gradient = run.gradients(batches(3)[2])["w"]
    run = trainer(optimizer=SGD(0.1, momentum=0.5), accumulate=2)
    assert len(fit(run, 3, Checkpoint(tmp_path), resume=tmp_path)) == 1
    velocity, saved = 0.5 * 2 + (3 + gradient) / 2, load_file(tmp_path / "step-000000008.safetensors")
    np.testing.assert_allclose(saved["velocity/w"], velocity, rtol=1e-6)
    np.testing.assert_allclose(saved["weights/w"], 1 - 0.1 * velocity, rtol=1e-6)


def test_version_1_opens_with_adam_doubles_and_external_data(tmp_path):
    text = "g (double[N,4] x) => (double[N,3] y) { y = Gemm(x, w, b) }"
    proto, shapes = parse(text, w=np.ones((4, 3)), b=np.zeros(3)), {"w": [4, 3], "b": [3]}
    options = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(proto, tmp_path / "m.onnx", **options)
    digests = [hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in ("m.onnx", "b", "w")]
    metadata = {"model": hashlib.sha256(" ".join(digests).encode()).hexdigest(), "optimizer": "Adam"}
    metadata |= {"run": "b" * 32, "accumulate": "1", "steps": "7", "updates": "7", "pending": "0"}
    metadata |= {"seed": "5", "place": "0"}
    values = {"weights": 1, "mean": 2, "square": 3, "peak": 400}
    tensors = {f"{kind}/{name}": (shape, x) for kind, x in values.items() for name, shape in shapes.items()}
    write_by_hand(tmp_path, "1", metadata, tensors, "F64")

    run = trainer(tmp_path / "m.onnx", optimizer=Adam(0.1, (0.5, 0.75), eps=0, amsgrad=True))
    batch = {"x": np.arange(8.0).reshape(2, 4), "target": np.array([0, 2])}
    fit(run, 0, resume=tmp_path)
    gradient = run.gradients(batch)["w"]
    run.fit([batch], callbacks=[Checkpoint(tmp_path)], progress=False)
    mean, path = (2 + gradient) / 2, tmp_path / "step-000000008.safetensors"
    np.testing.assert_allclose(load_file(path)["square/w"], 0.75 * 3 + 0.25 * gradient**2)
    change = 0.1 * mean / (1 - 0.5**8) / np.sqrt(400 / (1 - 0.75**8))
    np.testing.assert_allclose(load_file(path)["weights/w"], 1 - change)
    with safe_open(path, "numpy") as file:
        assert (metadata | {"steps": "8", "updates": "8", "place": "1"}).items() < file.metadata().items()


def test_version_1_of_several_ranks_opens(tmp_path):
    ours = replace(trainer(optimizer=SGD())._open().snapshot(), places="0 0 0")
    metadata = {"model": ours.model, "optimizer": "SGD", "run": "c" * 32, "accumulate": "1", "steps": "7"}
    metadata |= {"updates": "7", "pending": "0", "seed": "0", "place": "7", "places": "8 5 6"}
    write_by_hand(tmp_path, "1", metadata, {"weights/w": ([4, 3], 2), "weights/b": ([3], 3)})
    saved = checkpoint_file.restore(tmp_path / "step-000000007.safetensors", ours)
    assert (saved.places, saved.arrays["weights"]["b"].tolist()) == ("8 5 6", [3, 3, 3])


RELEASED = Path(__file__).with_name("checkpoints_version_1")


def released_run(**options):
    return trainer(RELEASED / "model.onnx", optimizer=AdamW(0.05), accumulate=2, **options)


@pytest.mark.parametrize("limit", [None, "1MiB"])
def test_a_run_of_version_1_goes_on_with_the_weights_that_it_began_with(tmp_path, limit):
    """Which are a mask and a merged tensor, and not the one in a Constant node."""
    shutil.copy(RELEASED / "step-000000003.safetensors", tmp_path)
    first, second = released_run(memory_limit=limit), released_run()
    assert first.weights().keys() == {"ones", "twin", "w", "held", "shift"}
    fit(first, 5, Checkpoint(tmp_path), resume=tmp_path)
    fit(second, 8, Checkpoint(tmp_path), resume=tmp_path)
    saved, expected = (load_file(folder / "step-000000008.safetensors") for folder in (tmp_path, RELEASED))
    assert second.weights().keys() == {"ones", "mask", "w", "shift"}
    assert saved.keys() - expected.keys() == {"statistics/mean", "statistics/variance"}
    for key, values in expected.items():
        np.testing.assert_allclose(saved[key], values, atol=1e-5, err_msg=key)
    second.export(tmp_path / "tuned.onnx")
    exported = {
        x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(tmp_path / "tuned.onnx").graph.initializer
    }
    for name in ("ones", "mask", "w", "shift"):
        np.testing.assert_array_equal(exported[name], saved[f"weights/{name}"])
    np.testing.assert_array_equal(exported["variance"], saved["statistics/variance"])


def test_the_running_statistics_that_version_1_lacks_are_estimated_from_the_skipped_batches():
    run = released_run()
    assert fit(run, 8, resume=RELEASED) == []
    saved, state = load_file(RELEASED / "step-000000008.safetensors"), run._open().snapshot()
    np.testing.assert_equal({key: checkpoint_file._by_key(state)[key] for key in saved}, saved)
    inputs = np.stack([batch["x"] @ saved["weights/w"] for batch in batches(8)])
    expected = [inputs.mean(1).mean(0), inputs.var(1, ddof=1).mean(0)]
    np.testing.assert_allclose([*state.arrays["statistics"].values()], expected, atol=1e-5)


def test_version_1_with_other_globs_is_refused_and_changes_nothing():
    run = released_run(trainable=["w", "h*"])
    with pytest.raises(InputError, match="'mask' is trained there and not here"):
        fit(run, 9, resume=RELEASED)
    assert fit(run, 3) == fit(released_run(trainable=["w", "h*"]), 3)
    with pytest.raises(InputError, match="Use a new trainer"):
        fit(run, 9, resume=RELEASED)


def test_a_newer_version_is_refused(tmp_path):
    write_as_documented(tmp_path, "3")
    with pytest.raises(InputError, match=r"format version 3.*upgrade"):
        fit(trainer(), 1, resume=tmp_path)
