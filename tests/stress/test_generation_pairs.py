"""Generation with each other feature: the blocks of features.py lie between two layers of attention."""

from contextlib import nullcontext

import numpy as np
import onnx
import onnxruntime
import pytest

import stolon
from tests.helpers.language_models import VOCABULARY, WEIGHTS, tiny_folder
from tests.helpers.models import parse
from tests.helpers.runtime import HANG
from tests.stress.features import (
    CONTROL_FLOW,
    DROP_IN,
    FEATURES,
    GENERATION,
    LIMIT,
    LORA,
    MAP,
    OPENCL,
    PACKED_WEIGHTS,
    PLACEMENT,
    PROFILING,
    QUANTISED,
    RATE,
    RDMA,
    STAGES,
    SUBMIT,
    TRAINED,
    TRAINING,
    TREE_ENSEMBLE,
    build,
    set_up,
)

# Some blocks mix a pass's rows, so only prompts of one token mean the same however they are read.
PROMPTS, COUNT = [[65], [98], [51]], 6
CACHES = [f"{kind}_{layer}" for layer in range(2) for kind in ("key", "value")]
ATTENTION = """
    query{i} = MatMul({x}, wq{i})  key{i} = MatMul({x}, wk{i})  value{i} = MatMul({x}, wv{i})
    heads{i}, present_key_{i}, present_value_{i} = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 2>
        (query{i}, key{i}, value{i}, past_key_{i}, past_value_{i}, end, length)
    mixed{i} = MatMul(heads{i}, wo{i})  attended{i} = Add({x}, mixed{i})"""
KERNELS = {
    CONTROL_FLOW: {"branch", "turn1"},
    TREE_ENSEMBLE: {"trees"},
    PACKED_WEIGHTS: {"nibbles"},
    QUANTISED: {"bytes0", "bytes1", "bytes2"},
}


def decoder(blocks):
    def caches(when):
        return ", ".join(f"float[1, 2, ?, 8] {when}_{name}" for name in CACHES)

    random = np.random.default_rng(1)
    shapes = {"words": (VOCABULARY, 128), "head": (128, VOCABULARY)}
    shapes |= {f"w{x}{i}": (16, 128) if x == "o" else (128, 16) for x in "qkvo" for i in range(2)}
    weights = {x: random.standard_normal(shapes[x], np.float32) / (1 if x == "words" else 8) for x in shapes}
    model = parse(
        f"""pair (int64[1, n] input_ids, int64[1, whole] attention_mask, {caches("past")})
        => (float[1, n, {VOCABULARY}] logits, {caches("present")}) {{
        seen = ReduceSum <keepdims = 0> (attention_mask, second)  last = Sub(seen, second)
        end = Cast <to = 6> (last)  size = Shape <start = 1> (attention_mask)  length = Cast <to = 6> (size)
        embedded = Gather(words, input_ids)  {ATTENTION.format(i=0, x="embedded")}
        x = Squeeze(attended0, first)
        [join] joined = Unsqueeze(y, first)  {ATTENTION.format(i=1, x="joined")}
        product = MatMul(attended1, head)  logits = Add(product, bias) }}""",
        first=[0], second=[1], turns=np.int64(17), bias=WEIGHTS["bias"], **weights,
    )  # fmt: skip
    middle, nodes = build(blocks), list(model.graph.node)
    join = [node.name for node in nodes].index("join")
    del model.graph.node[:]
    model.graph.node.extend([*nodes[:join], *middle.graph.node, *nodes[join:]])
    model.graph.initializer.extend(middle.graph.initializer)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    return model


def shortfalls(folder, tokens):
    """How far each new token's logit is below the best one, in ONNX Runtime."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    past = [np.zeros((1, 2, 0, 8), np.float32)] * len(CACHES)
    for seen in range(1, len(tokens)):
        feeds = {"input_ids": [[tokens[seen - 1]]], "attention_mask": [[1] * seen]}
        logits, *past = session.run(None, feeds | {f"past_{x}": y for x, y in zip(CACHES, past, strict=True)})
        yield logits.max() - logits[0, 0, tokens[seen]]


def tune(trial, folder):
    """The model learns to answer "!"."""
    settings = {"trainable": TRAINED} if LORA not in trial else {"lora": trial.options.pop("lora")}
    with stolon.Trainer(folder, optimizer=stolon.Adam(RATE / 10), threads=1, **settings) as trainer:
        trainer.fit([{"input_ids": [[*x, *b"!" * COUNT]]} for x in PROMPTS] * 30, progress=False)
        trainer.export(trial.folder / "tuned")
    return trial.folder / "tuned"


def least_limit(folder, options):
    limit = 1
    for _ in range(5):  # the weights, a pass and the pages may each ask for more
        try:
            with stolon.LanguageModel(folder, memory_limit=limit, **options) as lm:
                lm.generate(PROMPTS[0], max_new_tokens=COUNT)
            return limit
        except stolon.MemoryLimitError as error:
            limit = error.needed_bytes
    pytest.fail(f"{limit} bytes are still too few")


def generate(trial, folder):
    with stolon.LanguageModel(folder, **trial.options) as lm, trial.observed():
        if SUBMIT not in trial:
            return [lm.generate(prompt, max_new_tokens=COUNT).tokens for prompt in PROMPTS]
        futures = [lm.submit(prompt, max_new_tokens=COUNT) for prompt in PROMPTS]
        return [future.result(HANG).tokens for future in futures]


def try_generation(features, tmp_path):
    """A profile is the evidence that a feature took part."""
    trial = set_up(features - {LIMIT} | {PROFILING}, tmp_path)
    onnx.save(decoder(trial.blocks), (folder := tiny_folder(tmp_path / "model")) / "model.onnx")
    if TRAINING in trial:
        folder = tune(trial, folder)
    if LIMIT in features:
        trial.options["memory_limit"] = least_limit(folder, trial.options)
    is_unpaged = features & {CONTROL_FLOW, TREE_ENSEMBLE, PLACEMENT}
    with pytest.warns(UserWarning, match="one request at a time") if is_unpaged else nullcontext():
        replies = generate(trial, folder)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert len(reply) == COUNT
        assert max(shortfalls(folder, prompt + reply)) <= trial.tolerance(1e-4)
        assert (bytes(reply) == b"!" * COUNT) == (TRAINING in trial)
    assert {"layer0"}.union(*(KERNELS.get(x, ()) for x in features)) <= set(trial.kernels())
    for feature in features & {STAGES, RDMA, OPENCL, PLACEMENT}:
        feature.shows(trial)
    if LIMIT in features:
        assert "read blocks" in {event["name"] for event in trial.spans("copy")}


@pytest.mark.parametrize(
    "feature",
    [
        pytest.param(x, marks=[] if x in (SUBMIT, PACKED_WEIGHTS) else [pytest.mark.slow])
        for x in FEATURES
        if x not in (GENERATION, MAP, DROP_IN, RDMA)
    ],
    ids=lambda feature: feature.name,
)
def test_generation_with(feature, tmp_path, request):
    if feature in (OPENCL, PLACEMENT):
        request.getfixturevalue("opencl")
    try_generation({feature}, tmp_path)
