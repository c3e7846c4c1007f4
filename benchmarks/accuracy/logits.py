"""How far a quantised language model's logits are, on real text, from float32's with the same weights."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
from tokenizers import Tokenizer

import stolon
from stolon.cli.timing.race import relative_error
from stolon.core.dtypes import Array
from stolon.generate.sampling import Sampler

TEXT = Path(__file__).parents[2] / "LICENSE"
PROMPT, LENGTH = 256, 512
THREADS = 2


def logit_errors(folder: Path) -> dict[str, tuple[float, float]]:
    """For each way to run the folder: Stolon's relative L2 error, and ONNX Runtime's at those positions."""
    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(" ".join(TEXT.read_text().split())).ids[:LENGTH]
    file, feeds = folder / "model.onnx", first_feeds(folder, tokens)
    exact, theirs = onnxruntime_logits(in_float32(file), feeds), onnxruntime_logits(str(file), feeds)
    with stolon.load(file, threads=THREADS) as model:
        whole = model.run(feeds)["logits"][0]
    ours = {"load": whole, "LanguageModel": decoded_logits(folder, tokens)}
    return {
        name: (
            relative_error([x], [exact[-len(x) :]]),
            relative_error([theirs[-len(x) :]], [exact[-len(x) :]]),
        )
        for name, x in ours.items()
    }


def first_feeds(folder: Path, tokens: list[int]) -> dict[str, Array]:
    decoder = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    layers, ids = range(decoder["num_hidden_layers"]), np.array([tokens])
    cache = {f"past_key_values.{layer}.{part}": empty for layer in layers for part in ("key", "value")}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **cache}


def in_float32(file: Path) -> bytes:
    """The same weights, with activations that may not be rounded."""
    model = onnx.load(file)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
    return bytes(model.SerializeToString())


def onnxruntime_logits(model: str | bytes, feeds: Mapping[str, Array]) -> Array:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return np.asarray(onnxruntime.InferenceSession(model).run(["logits"], feeds)[0][0])


def decoded_logits(folder: Path, tokens: list[int]) -> Array:
    """Those from the prompt's last position on, through the model's own cache.

    No public call gives them, so this stands in for the sampler, and makes the reply follow the text.
    """
    seen: list[Array] = []
    following = [*tokens[PROMPT:], tokens[0]]  # the last is never fed

    def choose(_: Sampler, logits: Array) -> int:
        seen.append(logits.copy())
        return following[len(seen) - 1]

    with patch.object(Sampler, "choose", choose), stolon.LanguageModel(folder, threads=THREADS) as lm:
        reply = lm.generate(tokens[:PROMPT], max_new_tokens=len(following))
    if reply.tokens != following:
        raise RuntimeError("the reply left the text, so its logits cannot be compared")
    return np.stack(seen)
