"""A language model in stages gives the bits that it gives in one process."""

import os

import numpy as np
import onnx
import pytest

import stolon
from stolon.generate.decoder import Extension
from stolon.generate.staged_decoder import StagedDecoder
from tests.helpers.language_models import VOCABULARY, WEIGHTS, tiny_folder
from tests.helpers.models import parse
from tests.helpers.stages import kill, workers_of

LAYERS = 3
TEXTS = np.random.default_rng(0).integers(32, 127, (8, 300)).tolist()
LAYER = """
    q{i} = MatMul(x{i}, wq{i}) k{i} = MatMul(x{i}, wk{i}) v{i} = MatMul(x{i}, wv{i})
    y{i}, present_key_{i}, present_value_{i} = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 2> (q{i}, k{i}, v{i}, past_key_{i}, past_value_{i}, end32, total32)
    mixed{i} = MatMul(y{i}, wo{i}) x{next} = Add(x{i}, mixed{i})"""


@pytest.fixture(scope="module")
def layered(tmp_path_factory):
    def caches(kind):
        return ", ".join(f"float[1, 2, ?, 8] {kind}_{x}_{i}" for i in range(LAYERS) for x in ("key", "value"))

    text = f"""tiny (int64[1, n] input_ids, int64[1, total] attention_mask, {caches("past")})
        => (float[1, n, {VOCABULARY}] logits, {caches("present")}) {{
        x0 = Gather(words, input_ids)
        total = Shape <start = 1> (attention_mask) total32 = Cast <to = 6> (total)
        length = ReduceSum <keepdims = 0> (attention_mask, one)
        end = Sub(length, one) end32 = Cast <to = 6> (end)
        {"".join(LAYER.format(i=i, next=i + 1) for i in range(LAYERS))}
        product = MatMul(x{LAYERS}, head) logits = Add(product, bias) }}"""
    random, folder = np.random.default_rng(0), tiny_folder(tmp_path_factory.mktemp("layered"))
    weights = {
        f"w{x}{i}": random.standard_normal((16, 16), np.float32) / 3 for x in "qkvo" for i in range(LAYERS)
    }
    model = parse(text, one=[1], **weights, **{name: WEIGHTS[name] for name in ("words", "head", "bias")})
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder


@pytest.fixture(scope="module")
def whole(layered):
    with stolon.LanguageModel(layered, threads=1) as lm:
        yield lm


def replies(lm, prompts, count=12):
    futures = [lm.submit(prompt, max_new_tokens=count, temperature=1.5, seed=1) for prompt in prompts]
    return [future.result().tokens for future in futures]


@pytest.mark.parametrize("stages", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_requests_share_the_stages_and_get_the_bits_of_one_process(layered, whole, stages, monkeypatch):
    prompts = [text[: 1 + 40 * number] for number, text in enumerate(TEXTS)] + [TEXTS[7][:200]]
    with stolon.LanguageModel(layered, stages=stages, threads=1) as lm:
        decoder = lm._decoder
        assert isinstance(decoder, StagedDecoder)
        ours, theirs = (
            x.forward([Extension(x.new_cache(), TEXTS[0], True)]) for x in (decoder, whole._decoder)
        )
        np.testing.assert_array_equal(ours, theirs)
        assert sum(x.page_bytes for x in decoder._executor.split.stages) == whole._decoder._page_bytes
        depths, start = [], decoder.start
        monkeypatch.setattr(decoder, "start", lambda x: depths.append(len(lm._batch._passes) + 1) or start(x))
        assert replies(lm, prompts, 40) == replies(whole, prompts, 40)
        assert max(depths) == stages


def test_a_lost_worker_fails_its_requests_and_leaves_no_stale_cache(layered, whole):
    others, expected = workers_of(os.getpid()), replies(whole, TEXTS[:1])

    def kill_the_last(_=None):
        kill(next(pid for pid, stage in workers_of(os.getpid()).items() if stage and pid not in others))

    with stolon.LanguageModel(layered, stages=2, threads=1) as lm:
        with pytest.raises(stolon.WorkerError, match="worker"):
            lm.generate(TEXTS[0], max_new_tokens=5, on_text=kill_the_last)
        assert replies(lm, TEXTS[:1]) == expected
        kill_the_last()  # whose pages the prefix cache still names
        assert replies(lm, TEXTS[:1]) == expected


@pytest.mark.slow
def test_requests_wait_for_room_under_the_limit_that_a_refusal_names(layered, whole):
    with (
        stolon.LanguageModel(layered, stages=2, threads=1, memory_limit="64KiB") as lm,
        pytest.raises(stolon.MemoryLimitError, match="a prompt of 300 tokens") as refusal,
    ):
        replies(lm, TEXTS[:1])
    with stolon.LanguageModel(
        layered, stages=2, threads=1, memory_limit=refusal.value.needed_bytes + 4096
    ) as lm:
        assert replies(lm, TEXTS) == replies(whole, TEXTS)


@pytest.mark.slow
def test_pages_are_freed_ahead_of_the_pass_that_needs_their_room(layered, monkeypatch):
    with stolon.LanguageModel(layered, stages=2, threads=1, memory_limit="8MiB") as lm:
        decoder, passes = lm._decoder, []
        decoder.forward([Extension(decoder.new_cache(), TEXTS[0], True)])

        def start(feeds, epoch, start=decoder._executor.start):
            passes.append((len(feeds["ids"]), feeds["held"].tolist(), start(feeds, epoch)))
            return passes[-1][2]

        monkeypatch.setattr(decoder._executor, "start", start)
        decoder.forward([Extension(decoder.new_cache(), TEXTS[1][:9], True)])
        assert [(count, held, len(results()["logits"])) for count, held, results in passes] == [
            (0, [6], 0),
            (9, [6], 1),
        ]


@pytest.mark.slow
def test_more_stages_than_the_layers_make_run_as_exported(layered, whole):
    with pytest.warns(UserWarning, match="its layers make at most 4 stages"):
        lm = stolon.LanguageModel(layered, stages=5, threads=1)
    with lm:
        assert replies(lm, [TEXTS[0][:9]], 4) == replies(whole, [TEXTS[0][:9]], 4)
