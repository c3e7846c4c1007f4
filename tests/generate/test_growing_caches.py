"""A cache under GroupQueryAttention grows in place, and gives the logits of one that is copied."""

import numpy as np
import onnx
import pytest

import stolon
from tests.helpers.language_models import VOCABULARY, WEIGHTS, tiny_folder
from tests.helpers.models import parse

CACHE = "float[1, 1, past, 8]"
DECODER = """
    tiny (int64[1, n] input_ids, int64[1, total] attention_mask, {cache} past_key, {cache} past_value)
      => (float[1, n, {vocabulary}] logits, present_key, present_value) {{
        embedded = Gather(words, input_ids)
        {x}
        q = MatMul(x, wq)
        k = MatMul(x, narrow_k)
        v = MatMul(x, narrow_v)
        length = ReduceSum <keepdims = 0> (attention_mask, one)
        before = Sub(length, one)
        last = Cast <to = 6> (before)
        width = Shape <start = 1> (attention_mask)
        longest = Cast <to = 6> (width)
        y, present_key, present_value = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (
            q, k, v, past_key, past_value, last, longest)
        z = Add(x, y)
        product = MatMul(z, head)
        logits = Add(product, bias)
    }}"""
PLAIN = "x = Identity(embedded)"
# Spare rows would change each of these.
MEDDLING = {
    "measures": "s = Shape <start = 2, end = 3> (past_key) p = Gather(places, s) x = Add(embedded, p)",
    "reads": "e = Exp(past_value) t = ReduceSum <keepdims = 0> (e) c = Sin(t) x = Add(embedded, c)",
    "branches": """s = Shape <start = 2, end = 3> (past_key) first = Less(s, one)
        x = If(first) <then_branch = a () => (u) { u = Neg(embedded) },
                       else_branch = b () => (w) { w = Identity(embedded) }>""",
}


def folder_with(path, x):
    weights = WEIGHTS | {"narrow_k": WEIGHTS["wk"][:, :8], "narrow_v": WEIGHTS["wv"][:, :8], "one": [1]}
    model = parse(DECODER.format(cache=CACHE, vocabulary=VOCABULARY, x=x), **weights)
    onnx.save(model, tiny_folder(path) / "model.onnx")
    return path


def copying_tokens(folder, prompt, count):
    """By plain runs, each of which gives a new cache."""
    cache, tokens, new = [np.zeros((1, 1, 0, 8), np.float32)] * 2, list(prompt), prompt
    with stolon.load(folder / "model.onnx") as model:
        for _ in range(count):
            feeds = [np.array([new]), np.ones((1, len(tokens)), np.int64), *cache]
            logits, *cache = model.run({x.name: y for x, y in zip(model.inputs, feeds, strict=True)}).values()
            tokens += (new := [int(logits[0, -1].argmax())])
    return tokens[-count:]


def test_the_cache_stays_where_it_is_until_it_is_full(tmp_path):
    with stolon.LanguageModel(folder_with(tmp_path, PLAIN)) as lm:
        _, first = lm._decoder.forward([1, 2, 3], None)
        _, second = lm._decoder.forward([4], first)
        _, third = lm._decoder.forward([5] * 125, second)
        keys = [cache.arrays["past_key"] for cache in (first, second, third)]
        assert np.shares_memory(keys[0], keys[1])
        assert [x.shape[2] for x in keys] == [128, 128, 256]
        assert np.array_equal(keys[2][:, :, :4], keys[1][:, :, :4])
        assert all(x.in_place for x in lm._decoder._model._variants().latest.program.donations)


def test_requests_that_share_a_prefix_keep_their_own_tokens(tmp_path):
    folder, random = folder_with(tmp_path, PLAIN), np.random.default_rng(0)
    shared = random.integers(32, 127, 130).tolist()
    prompts = [
        [*shared, *random.integers(32, 127, count).tolist()] for count in (3, 100, 0)
    ]  # one passes 256
    expected = [copying_tokens(folder, prompt, 40) for prompt in prompts]
    with stolon.LanguageModel(folder) as lm:
        assert lm.generate(prompts[0], max_new_tokens=40).tokens == expected[0]
        futures = [lm.submit(prompt, max_new_tokens=40) for prompt in prompts]
        assert [future.result().tokens for future in futures] == expected


@pytest.mark.sweep
@pytest.mark.parametrize("way", MEDDLING)
def test_a_model_that_looks_at_its_cache_gets_no_spare_rows(way, tmp_path):
    folder = folder_with(tmp_path, MEDDLING[way])
    with stolon.LanguageModel(folder) as lm:
        assert lm.generate([40, 50], max_new_tokens=12).tokens == copying_tokens(folder, [40, 50], 12)
        assert lm._decoder.forward([1, 2, 3], None)[1].arrays["past_key"].shape[2] == 3
