"""The benchmark cases: a model of the zoo, its inputs, and how closely engines must agree on it."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from benchmarks.models.zoo import model_path
from stolon.cli.timing.engine import TimingJob
from stolon.core.dtypes import Array

Feeds = dict[str, Array]


@dataclass(frozen=True)
class Conversion:
    """Rounding lets two correct engines differ widely on a converted model: by a tenth, in int8.

    So each is judged by its distance from the float32 original, beside ONNX Runtime's distance.
    """

    original: str
    factor: float
    margin: float = 0.0

    def tolerance(self, onnxruntime_error: float) -> float:
        return self.factor * onnxruntime_error + self.margin


to_int8 = partial(Conversion, factor=1.25)
to_float16 = partial(Conversion, factor=1.5, margin=0.002)


@dataclass(frozen=True)
class Case:
    model: str
    draw: Callable[[Generator], Feeds]
    tolerance: float = 1e-4  # of the relative L2 error against ONNX Runtime
    conversion: Conversion | None = None  # then it gives the tolerance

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


def text(random: Generator, length: int) -> Feeds:
    return {name: x for name, x in sentences(random, 1, length).items() if name != "token_type_ids"}


def noise_in(name: str, *shape: int, scale: float = 1.0) -> Callable[[Generator], Feeds]:
    return lambda random: {name: scale * noise(random, *shape)}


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


# The core cases, which the other benchmarks use too.
CASES = {
    "minilm-1x16": Case("minilm", lambda random: sentences(random, 1, 16)),
    "minilm-1x128": Case("minilm", lambda random: sentences(random, 1, 128)),
    "minilm-32x256": Case("minilm", lambda random: sentences(random, 32, 256)),
    "minilm-int8-1x128": Case(
        "minilm-int8", lambda random: sentences(random, 1, 128), conversion=to_int8("minilm")
    ),
    "resnet50": Case("resnet50", noise_in("pixel_values", 1, 3, 224, 224)),
    "whisper-encoder": Case("whisper-encoder", noise_in("input_features", 1, 80, 3000)),
    "smollm2-prefill": Case("smollm2", lambda random: tokens(random, new=64, past=0), 1e-3),
    "smollm2-decode": Case("smollm2", lambda random: tokens(random, new=1, past=128), 1e-3),
    "ocr-det": Case("ocr-det", noise_in("x", 1, 3, 640, 640), 1e-3),
    "magika": Case("magika", lambda random: {"bytes": random.integers(0, 256, (1, 2048), np.int32)}, 1e-3),
    "silero-vad": Case("silero-vad", audio, 1e-3),
    "piper": Case("piper", lambda random: phonemes(random, 60), 1e-3),
}

CONVERTED = {
    "resnet50-int8": Case("resnet50-int8", CASES["resnet50"].draw, conversion=to_int8("resnet50")),
    "minilm-fp16-1x128": Case("minilm-fp16", CASES["minilm-1x128"].draw, conversion=to_float16("minilm")),
}

# Other families and exporters, at the sizes that their own packages and model cards use.
WIDER = {
    "ocr-rec": Case("ocr-rec", noise_in("x", 6, 3, 48, 320), 1e-3),
    "ocr-cls": Case("ocr-cls", noise_in("x", 6, 3, 48, 192)),
    "basic-pitch": Case("basic-pitch", noise_in("serving_default_input_2:0", 1, 43844, 1, scale=0.1)),
    "mpnet": Case("mpnet", lambda random: text(random, 128)),
    "mobilenet-v3": Case("mobilenet-v3", noise_in("x", 1, 3, 224, 224)),
    "convnext-tiny": Case("convnext-tiny", noise_in("pixel_values", 1, 3, 224, 224)),
    "unet": Case("unet", noise_in("x", 1, 3, 256, 256)),
    "yolov8n": Case("yolov8n", lambda random: {"images": random.random((1, 3, 320, 320), np.float32)}),
    "dinov2-small": Case("dinov2-small", noise_in("pixel_values", 1, 3, 224, 224)),
    "wav2vec2": Case("wav2vec2", noise_in("input_values", 1, 48000)),
    "lstm-tagger": Case("lstm-tagger", lambda random: {"x": random.integers(0, 20000, (1, 64))}),
    "speech-embedding": Case("speech-embedding", noise_in("input_1", 1, 76, 32, 1)),
}

# These stand for the models that users bring, so they are timed but never profiled or tuned for.
SET_ASIDE = {
    "efficientnet-b0": Case("efficientnet-b0", noise_in("x", 1, 3, 224, 224)),
    "t5-encoder": Case("t5-encoder", lambda random: text(random, 128)),
    "swin-tiny": Case("swin-tiny", noise_in("pixel_values", 1, 3, 224, 224)),
    "detr": Case("detr", noise_in("pixel_values", 1, 3, 480, 640)),
    "gru-speech": Case("gru-speech", noise_in("x", 1, 1, 161, 300)),
    "deeplab-v3": Case("deeplab-v3", noise_in("x", 1, 3, 520, 520)),
    "melspectrogram": Case("melspectrogram", noise_in("input", 1, 1760, scale=1000)),
}

GROUPS = {"core": CASES, "converted": CONVERTED, "wider": WIDER, "set-aside": SET_ASIDE}
ALL_CASES = {name: case for group in GROUPS.values() for name, case in group.items()}


def case_name(text: str) -> str:
    """An argparse type. `choices` would refuse an empty list of cases."""
    if text not in CASES:
        raise ArgumentTypeError(f"unknown case {text!r}: the choices are {', '.join(CASES)}")
    return text
