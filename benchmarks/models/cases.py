"""The benchmark cases: a model of the zoo, its inputs, and how closely engines must agree on it."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from benchmarks.models.zoo import model_path
from stolon.cli.timing.engine import TimingJob
from stolon.core.dtypes import Array

Feeds = dict[str, Array]


@dataclass(frozen=True)
class Case:
    model: str
    draw: Callable[[Generator], Feeds]
    tolerance: float = 1e-4  # of the relative L2 error against ONNX Runtime
    quantises: str | None = None  # a float model, which then takes ONNX Runtime's place as the judge

    def feeds(self) -> Feeds:
        """The same inputs every time, whichever cases ran before."""
        return self.draw(np.random.default_rng(0))

    def job(self, threads: int) -> TimingJob:
        return TimingJob(str(model_path(self.model)), self.feeds(), {"threads": threads})


def noise(random: Generator, *shape: int) -> Array:
    return random.standard_normal(shape, dtype=np.float32)


def sentences(random: Generator, batch: int, length: int) -> Feeds:
    ids = random.integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def tokens(random: Generator, new: int, past: int) -> Feeds:
    slots = [f"past_key_values.{layer}.{kind}" for layer in range(30) for kind in ("key", "value")]
    return {
        "input_ids": random.integers(10, 20000, (1, new)),
        "attention_mask": np.ones((1, new + past), np.int64),
        **{slot: noise(random, 1, 3, past, 64) for slot in slots},
    }


def audio(random: Generator) -> Feeds:
    return {"input": noise(random, 1, 576), "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}


def phonemes(random: Generator, length: int) -> Feeds:
    return {
        "input": random.integers(3, 100, (1, length)),
        "input_lengths": np.array([length]),
        "scales": np.array([0, 1, 0], np.float32),  # no noise, so the voice is deterministic
    }


CASES = {
    "minilm-1x16": Case("minilm", lambda random: sentences(random, 1, 16)),
    "minilm-1x128": Case("minilm", lambda random: sentences(random, 1, 128)),
    "minilm-32x256": Case("minilm", lambda random: sentences(random, 32, 256)),
    "minilm-int8-1x128": Case("minilm-int8", lambda random: sentences(random, 1, 128), quantises="minilm"),
    "resnet50": Case("resnet50", lambda random: {"pixel_values": noise(random, 1, 3, 224, 224)}),
    "whisper-encoder": Case("whisper-encoder", lambda random: {"input_features": noise(random, 1, 80, 3000)}),
    "smollm2-prefill": Case("smollm2", lambda random: tokens(random, new=64, past=0), 1e-3),
    "smollm2-decode": Case("smollm2", lambda random: tokens(random, new=1, past=128), 1e-3),
    "ocr-det": Case("ocr-det", lambda random: {"x": noise(random, 1, 3, 640, 640)}, 1e-3),
    "magika": Case("magika", lambda random: {"bytes": random.integers(0, 256, (1, 2048), np.int32)}, 1e-3),
    "silero-vad": Case("silero-vad", audio, 1e-3),
    "piper": Case("piper", lambda random: phonemes(random, 60), 1e-3),
}


def case_name(text: str) -> str:
    """An argparse type. `choices` would refuse an empty list of cases."""
    if text not in CASES:
        raise ArgumentTypeError(f"unknown case {text!r}: the choices are {', '.join(CASES)}")
    return text
