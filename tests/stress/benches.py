"""Calls on language models, trainers, native loops and the drop-in, for Ctrl-C and forks to cut into.

A bench's `check` must pass whichever of its calls was cut short, and `usage` must come back to what it was.
`before_CALL` prepares a call, and `after_CALL` looks at what it left.
The frames of its `MAKERS` hold what they were making, until the traceback goes.
"""

import copy
import itertools
import json
import os
import pickle
import shutil
import tempfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import psutil

import stolon
from benchmarks.stress import soak_work
from stolon.compat import ort
from tests.helpers.language_models import END, TURN, greedy_tokens, tiny_folder
from tests.helpers.models import assert_close, parse
from tests.helpers.runtime import DENSE, HANG, W, dense, eventually, rows

cpu = stolon.device("cpu")


def new_folder(stack):
    """A forked child leaves it to the parent."""
    folder, process = Path(tempfile.mkdtemp()), os.getpid()
    stack.callback(lambda: os.getpid() == process and shutil.rmtree(folder))
    return folder


def process_usage():
    process = psutil.Process()
    return cpu.memory_stats().used, process.num_fds(), len(process.children())


class LanguageBench:
    MAKERS = ("load", "load_and_drop")
    PROMPT, CHAT = "Once upon a time, " * 4, ({"role": "user", "content": "Hi"},)  # longer than a page
    TOKENS = greedy_tokens(PROMPT, 3)
    CHAT_TOKENS = greedy_tokens([TURN, *b"user\nHi", END, *b"\n", TURN, *b"assistant\n"], 2)

    def __init__(self, stack, **options):
        self.folder, self.options = tiny_folder(new_folder(stack)), {"threads": 1, **options}
        self.lm, self.doomed = stack.enter_context(self._new()), None

    def _new(self):
        return stolon.LanguageModel(self.folder, **self.options)

    def generate(self):
        assert self.lm.generate(self.PROMPT, max_new_tokens=3).tokens == self.TOKENS

    def chat(self):
        assert self.lm.generate(self.CHAT, max_new_tokens=2).tokens == self.CHAT_TOKENS

    def follow_a_schema(self):
        assert json.loads(self.lm.generate("Sure?", json_schema={"const": 42}).text) == 42

    def stream(self):
        assert list("".join(self.lm.stream(self.PROMPT, max_new_tokens=3)).encode()) == self.TOKENS

    def after_stream(self):
        """No request runs on that nobody can cancel."""
        with self.lm._batch._lock:
            assert all(x.future.done() for x in self.lm._batch._requests)

    def drop_a_stream(self):
        assert ord(next(self.lm.stream(self.PROMPT, max_new_tokens=200))) == self.TOKENS[0]

    after_generate = after_drop_a_stream = after_stream

    def submit(self):
        first, second = (self.lm.submit(self.PROMPT, max_new_tokens=3) for _ in range(2))
        second.cancel()
        first.add_done_callback(lambda _: None)
        assert first.result().tokens == self.TOKENS

    def load(self):
        with self._new() as lm:
            assert lm.generate(self.CHAT, max_new_tokens=2).tokens == self.CHAT_TOKENS
            assert lm.generate("Sure?", json_schema={"const": 42}).text == "42"

    def load_and_drop(self):
        assert self._new().generate(self.PROMPT, max_new_tokens=3).tokens == self.TOKENS

    def before_close(self):
        self.doomed = self._new()
        self.doomed.submit(self.PROMPT)

    def close(self):
        self.doomed.close()

    def check(self):
        self.generate()
        if doomed := self.doomed:
            self.doomed = None
            doomed.close()
            assert doomed._decoder._model._executor is None

    def usage(self):
        eventually(lambda: "stolon-generate" not in [thread.name for thread in threading.enumerate()])
        while prefixes := self.lm._batch._prefixes:
            prefixes.drop_oldest()
        decoder = self.lm._decoder
        return process_usage(), decoder.room(), len(getattr(decoder, "_held", ()))


def squared_error(outputs, batch):
    return np.mean((outputs["y"] - batch["target"]) ** 2)


class TrainingBench:
    """Every step is on the same batch, so the count of steps tells what the weights must be."""

    MAKERS = ("make",)
    MODEL = parse("g (float[N,16] x) => (float[N,16] y) { [layer] y = MatMul(x, w) }", w=W)
    X, TARGET, RATE = rows(5)["x"], rows(5, seed=1)["x"], 0.01

    def __init__(self, stack, loss="mse", **options):
        self.loss, self.options, self.folder = loss, options, new_folder(stack)
        self.batch, self.trainer = {"x": self.X, "target": self.TARGET}, stack.enter_context(self._new())
        self.expected, self.steps = self.trainer.weights(), 0

    def _new(self):
        return stolon.Trainer(self.MODEL, self.loss, stolon.SGD(lr=self.RATE), threads=1, **self.options)

    def _matrix(self):
        if "lora" not in self.options:
            return self.expected["w"]
        a, b = (self.expected[name] for name in sorted(self.expected))
        return W + (b @ a).T

    def _follow_a_step(self):
        slope = self.X.T @ (self.X @ self._matrix() - self.TARGET) * (2 * self.RATE / self.TARGET.size)
        if "lora" not in self.options:
            self.expected["w"] -= slope
        else:
            a, b = (self.expected[name] for name in sorted(self.expected))
            a[...], b[...] = a - b.T @ slope.T, b - slope.T @ a.T

    def step(self):
        self.trainer.step(self.batch)

    def predict(self):
        self.trainer.predict({"x": self.X})

    def evaluate(self):
        self.trainer.evaluate([self.batch] * 2)

    def fit(self):
        self.trainer.fit([self.batch] * 2, epochs=2, validation=[self.batch], progress=False)

    def before_export(self):
        (self.folder / "tuned.onnx").unlink(missing_ok=True)

    def export(self):
        self.trainer.export(self.folder / "tuned.onnx")

    def make(self):
        with self._new() as trainer:
            trainer.step(self.batch)
            trainer.evaluate([self.batch])

    def check(self):
        for _ in range(self.steps, self.trainer.steps):
            self._follow_a_step()
        self.steps, y = self.trainer.steps, self.X @ self._matrix()
        assert_close(self.trainer.weights().values(), self.expected.values(), 1e-4)
        assert_close(self.trainer.predict({"x": self.X}).values(), [y], 1e-4)
        assert np.isclose(self.trainer.evaluate([self.batch])["loss"], np.mean((y - self.TARGET) ** 2), 1e-3)

    def after_export(self):
        assert [x.name for x in self.folder.iterdir()] in ([], ["tuned.onnx"])
        for path in self.folder.iterdir():
            (matrix,) = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
            assert_close([matrix], [self._matrix()], 1e-4)

    def usage(self):
        return process_usage(), self.trainer.memory_stats().used


class TuningBench:
    """A language model's adapters. They stay at their start, so its export answers as the original does."""

    MAKERS = ("export",)

    def __init__(self, stack):
        self.original, self.tuned = tiny_folder(new_folder(stack)), new_folder(stack) / "tuned"
        trainer = stolon.Trainer(self.original, lora=stolon.LoRA(["*q_proj*"], rank=2), threads=1)
        self.trainer = stack.enter_context(trainer)

    def encode(self):
        chat = [*LanguageBench.CHAT, {"role": "assistant", "content": "Ho"}]
        assert self.trainer.encode([chat])["input_ids"][0, :5].tolist() == [TURN, *b"user"]

    def before_export(self):
        shutil.rmtree(self.tuned, ignore_errors=True)

    def export(self):
        self.trainer.export(self.tuned)

    def check(self):
        self.encode()

    def after_export(self):
        """It has all its files, or none."""
        if names := {path.name for path in self.tuned.glob("*")}:
            assert names == {path.name for path in self.original.iterdir()}, names

    def usage(self):
        return process_usage()


class NativeBench:
    """A loop whose output grows, trees and packed weights, on ever-new shapes."""

    MAKERS = ("load_a_loop",)

    def __init__(self, stack, **options):
        self.options, self.dice = {"threads": 2, **options}, np.random.default_rng(0)
        kinds = soak_work.control_flow, soak_work.trees, soak_work.packed_weights
        self.models = {x: stack.enter_context(stolon.load(x.model, **self.options)) for x in kinds}
        self.examples = {kind: kind.example(self.dice) for kind in kinds}

    def before_loop(self):
        self.examples = {kind: kind.example(self.dice) for kind in self.models}

    before_trees = before_packed_weights = before_loop

    def _run(self, kind):
        return self.models[kind].run(self.examples[kind][0])

    def loop(self):
        self._run(soak_work.control_flow)

    def trees(self):
        self._run(soak_work.trees)

    def packed_weights(self):
        self._run(soak_work.packed_weights)

    def long_loop(self):
        self.models[soak_work.control_flow].run({"x": np.ones((2, 2), np.float32), "n": 50_000})

    def load_a_loop(self):
        """Its table is made, and its workspace grows, in the first runs."""
        with stolon.load(soak_work.control_flow.model, **self.options) as model:
            for turns in (3, 3, 300):
                model.run({"x": np.ones((2, 2), np.float32), "n": turns})

    def check(self):
        for kind, (_, expected) in self.examples.items():
            assert_close(self._run(kind).values(), expected, 1e-4)

    def usage(self):
        return process_usage(), [x._open().shared.pool.stats().used for x in self.models.values()]


class DropInBench:
    MAKERS = ("pickle", "values", "bind_anew")
    FEEDS = rows(5)

    def __init__(self, stack):
        self.session = ort.InferenceSession(DENSE.SerializeToString())
        self.fed, self.out = (ort.OrtValue.ortvalue_from_numpy(self.FEEDS["x"].copy()) for _ in range(2))
        self.binding = self.session.io_binding()
        self.binding.bind_ortvalue_input("x", self.fed)
        self.binding.bind_ortvalue_output("y", self.out)

    def values(self):
        self.fed.update_inplace(self.FEEDS["x"])
        (y,) = self.session.run_with_ort_values(None, {"x": ort.OrtValue.from_dlpack(self.fed)})
        assert copy.deepcopy(y).shape() == [5, 16]

    def run_bound(self):
        self.session.run_with_iobinding(self.binding, ort.RunOptions())

    def bind_anew(self):
        binding = self.session.io_binding()
        binding.bind_cpu_input("x", self.FEEDS["x"])
        binding.bind_output("y")
        for _ in range(2):
            self.session.run_with_iobinding(binding)
        binding.copy_outputs_to_cpu()

    def run_async(self):
        (ended := threading.Lock()).acquire()
        self.session.run_async(None, self.FEEDS, lambda *_: ended.release(), None)
        assert ended.acquire(timeout=HANG)

    def pickle(self):
        twin = pickle.loads(pickle.dumps(self.session))
        assert twin.run(None, self.FEEDS)[0].shape == (5, 16)
        assert twin.get_outputs()[0].shape == ["N", 16]

    def check(self):
        self.out.numpy().fill(0)
        self.run_bound()
        assert_close([self.out.numpy(), *self.session.run(None, self.FEEDS)], [dense(self.FEEDS)] * 2)
        self.run_async()

    def usage(self):
        return process_usage()


class SharedMemoryBench:
    """Tensors of changing sizes, up to 1 MiB, between two stages."""

    MAKERS = ()

    def __init__(self, stack):
        self.options = {"stages": 2, "threads": 1}
        self.model = stack.enter_context(stolon.load(DENSE, **self.options))
        self.x, self.sizes = rows(2**14)["x"], itertools.count(2**10, 997)

    def _feeds(self):
        return {"x": self.x[: next(self.sizes) % len(self.x)]}

    def run(self):
        self.model.run(self._feeds())

    def submit(self):
        first, second = self.model.submit(self._feeds()), self.model.submit(self._feeds())
        first.cancel()
        second.result()

    def map(self):
        list(self.model.map([self._feeds() for _ in range(3)]))

    def check(self):
        feeds = {"x": self._feeds()["x"][::-8]}  # other numbers than any call left in the memory
        assert_close(self.model.run(feeds, timeout=HANG).values(), [dense(feeds)], 1e-4)

    def usage(self):
        return process_usage(), self.model._open()._job.running().calls()


REQUESTS = "generate chat follow_a_schema stream drop_a_stream submit load close"
TRAINING = "step predict evaluate fit export make"
BENCHES = {
    "language": (LanguageBench, f"{REQUESTS} load_and_drop"),
    "limited-language": (partial(LanguageBench, memory_limit="4MiB"), REQUESTS),
    "staged-language": (partial(LanguageBench, stages=2), REQUESTS),
    "training": (TrainingBench, TRAINING),
    "limited-training": (partial(TrainingBench, memory_limit="4MiB"), TRAINING),
    "lora": (partial(TrainingBench, loss=squared_error, lora=stolon.LoRA(rank=2, alpha=2)), TRAINING),
    "tuning": (TuningBench, "encode export"),
    "native": (NativeBench, "loop long_loop load_a_loop trees packed_weights"),
    "drop-in": (DropInBench, "values run_bound bind_anew run_async pickle"),
    "shared-memory": (SharedMemoryBench, "run submit map"),
}
