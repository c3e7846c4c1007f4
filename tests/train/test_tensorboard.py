import io
import struct
import sys

import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from stolon import SGD, Checkpoint, InputError, StolonError, TensorBoard
from tests.helpers.small_run import batches, files_limited_to, fit, trainer


def events(folder):
    for path in sorted(folder.glob("events.out.tfevents.*")):
        file = io.BytesIO(path.read_bytes())
        while length := file.read(8):
            assert struct.unpack("<I", file.read(4)) == (masked_crc32c(length),)
            content = file.read(*struct.unpack("<Q", length))
            assert struct.unpack("<I", file.read(4)) == (masked_crc32c(content),)
            yield Event.FromString(content)


def logged(folder, tag, kind="simple_value"):
    return {x.step: getattr(v, kind) for x in events(folder) for v in x.summary.value if v.tag == tag}


@pytest.mark.parametrize(("every", "sink_size", "reports"), [(1, 1, [1, 2, 3, 4, 5, 6, 7]), (2, 3, [3, 6])])
def test_scalars(tmp_path, every, sink_size, reports):
    run, norms = trainer(optimizer=SGD(lambda updates: 1 / (1 + updates))), {}
    watch = lambda x, _: norms.update({x.steps: x.gradient_norm})  # noqa: E731
    losses = fit(run, 7, TensorBoard(tmp_path / "a/b", every), watch, sink_size=sink_size)
    assert logged(tmp_path / "a/b", "loss") == {n: losses[n - 1] for n in range(every, 8, every)}
    assert logged(tmp_path / "a/b", "learning_rate") == pytest.approx({n: 1 / n for n in reports})
    assert logged(tmp_path / "a/b", "gradient_norm") == pytest.approx({n: norms[n] for n in reports})


def test_validation(tmp_path):
    run, held_out = trainer(), list(batches(2))
    run.fit(list(batches(3)), 2, validation=held_out, callbacks=[TensorBoard(tmp_path)], progress=False)
    losses = logged(tmp_path, "validation/loss")
    assert list(losses) == [3, 6]
    assert losses[6] == pytest.approx(run.evaluate(held_out)["loss"])


def test_histograms(tmp_path):
    fit(run := trainer(), 5, TensorBoard(tmp_path, histograms_every=2))
    histograms, w = logged(tmp_path, "weights/w", "histo"), run.weights()["w"]
    assert list(histograms) == [2, 4, 5]
    last = histograms[5]
    assert (last.min, last.max, last.num) == (w.min(), w.max(), 12)
    assert (last.sum, last.sum_squares) == pytest.approx((w.sum(), (w * w).sum()), rel=1e-5)
    assert np.cumsum(last.bucket).tolist() == [(w <= limit).sum() for limit in last.bucket_limit]


def test_images(tmp_path):
    colour = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    images = {"grey": [[-1, 0.2], [1, 7]], "colour": colour}
    fit(trainer(), 4, TensorBoard(tmp_path, images=lambda _: images, images_every=2))
    for tag, expected in (("grey", np.dstack([[[0, 51], [255, 255]]] * 3)), ("colour", colour)):
        found = logged(tmp_path, tag, "image")
        assert list(found) == [2, 4]
        np.testing.assert_array_equal(Image.open(io.BytesIO(found[4].encoded_image_string)), expected)


@pytest.mark.parametrize("images", [[1], {"a": np.zeros((3, 8, 8))}, {"a": np.zeros((8, 8), int)}])
def test_bad_images(tmp_path, images):
    with pytest.raises(InputError, match="image"):
        fit(trainer(), 1, TensorBoard(tmp_path, images=lambda _: images))


def test_a_resume_marks_the_steps_that_it_takes_again(tmp_path):
    def crash(trainer, _):
        if trainer.steps == 5:
            raise KeyboardInterrupt

    callbacks = Checkpoint(tmp_path, every=3), TensorBoard(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(trainer(), 6, *callbacks, crash)
    assert list(logged(tmp_path, "loss")) == [1, 2, 3, 4, 5]
    fit(trainer(), 6, *callbacks, resume=tmp_path)
    assert [x.step for x in events(tmp_path) if x.session_log.status == SessionLog.START] == [1, 4]
    assert list(logged(tmp_path, "loss").values()) == fit(trainer(), 6)


def test_a_full_disk_is_an_error(tmp_path):
    fit(run := trainer(), 1, board := TensorBoard(tmp_path))
    loss = run.step(batches(1)[0])
    with files_limited_to(10), pytest.raises(StolonError, match=r"cannot write .*tfevents"):
        board.on_steps(run, [loss])


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(StolonError, match=r"pip install 'stolon\[tensorboard\]'"):
        TensorBoard(tmp_path)
