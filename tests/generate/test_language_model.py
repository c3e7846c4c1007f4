"""Requests: what they give, how they share the model, and how they end."""

import atexit
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import wait
from functools import partial

import numpy as np
import pytest

import stolon
from tests.helpers.language_models import CONTEXT, END, TURN, VOCABULARY, greedy_tokens, next_logits

LONG = np.random.default_rng(0).integers(32, 127, 600).tolist()
PERSON = {
    "type": "object",
    "properties": {
        "name": {"enum": ["Zoë", "日本"]},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}

either_decoder = pytest.mark.parametrize("folder", ["paged", "copying"], indirect=True)


class Gate:
    """An `on_text` that holds up all requests at its first piece."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, _):
        self.reached.set()
        assert self.opened.wait(60)


def held_at(lm, prompt="held", **settings):
    future = lm.submit(prompt, on_text=(gate := Gate()), **settings)
    assert gate.reached.wait(60)
    return future, gate.opened.set


@either_decoder
@pytest.mark.parametrize("length", [1, 5, 128, 129, 300])
def test_greedy_tokens_are_those_of_a_pass_over_the_whole_text(lm, length):
    expected = greedy_tokens(LONG[:length], 8)
    reply = lm.generate(LONG[:length], max_new_tokens=8)
    assert reply == stolon.Reply(bytes(expected).decode(), expected, "length", length)


def test_each_kind_of_prompt(lm):
    chat = [TURN, *"user\né?".encode(), END, 10, TURN, *b"assistant\n"]
    for prompt, tokens in [([{"role": "user", "content": "é?"}], chat), ("é?", "é?"), (np.array(chat), chat)]:
        assert lm.generate(prompt, max_new_tokens=6).tokens == greedy_tokens(tokens, 6)


@pytest.mark.parametrize(
    ("folder", "parts"),
    [("paged", [(0, 256), (256, 44), (300, 1)]), ("copying", [(0, 128), (128, 128), (256, 44), (300, 1)])],
    indirect=["folder"],
)
def test_a_long_prompt_goes_in_chunks(lm, passes, parts):
    lm.generate(LONG[:300], max_new_tokens=2)
    assert [each.parts for each in passes] == [[part] for part in parts]
    assert [len(each.logits) for each in passes[-3:]] == [0, 1, 1]
    np.testing.assert_allclose(passes[-2].logits[0], next_logits(LONG[:300]), atol=1e-4)


@pytest.mark.parametrize("folder", ["copying"], indirect=True)
def test_only_the_last_logits_are_computed(lm):
    shapes = {"input_ids": (1, 100), "attention_mask": (1, 101), "position_ids": (1, 100)}
    assert lm._decoder._model.summary(shapes).output_shapes["logits"] == (1, 1, VOCABULARY)


def test_a_plain_load_of_the_same_file_still_gives_all_logits(lm, folder):
    with stolon.load(folder / "model.onnx") as model:
        shapes = {"input_ids": (1, 100), "attention_mask": (1, 101)}
        assert model.summary(shapes).output_shapes["logits"] == (1, 100, VOCABULARY)


@pytest.mark.parametrize(
    ("folder", "earlier", "start"),
    [
        *(("paged", LONG[:count], count) for count in (3, 256, 300)),
        *(("paged", *case) for case in [(LONG[:400], 399), (LONG, 399), ([33, *LONG[1:300]], 0)]),
        *(
            ("copying", LONG[:count], start)
            for count, start in [(300, 256), (256, 256), (400, 384), (600, 0)]
        ),
    ],
    indirect=["folder"],
)
def test_an_earlier_prompts_cache_is_reused_and_changes_no_bit(folder, lm, passes, earlier, start):
    lm.generate(LONG[:400], max_new_tokens=3)
    alone = [row for each in passes for row in each.logits]
    with stolon.LanguageModel(folder) as other:
        other.generate(earlier, max_new_tokens=3)
        passes.clear()
        other.generate(LONG[:400], max_new_tokens=3)
    assert passes[0].parts[0][0] == start
    assert np.array_equal([row for each in passes for row in each.logits], alone)


def test_a_chat_goes_on_from_the_end_of_its_last_reply(lm, passes):
    text = [*LONG[:10], *lm.generate(LONG[:10], max_new_tokens=90).tokens, *LONG[:5]]
    assert lm.generate(text, max_new_tokens=1).tokens == greedy_tokens(text, 1)
    assert passes[-1].parts == [(99, 6)]


def test_one_pass_serves_all_replies_and_fills_up_with_prompts(lm, passes):
    first, release = held_at(lm, max_new_tokens=4)
    prompts = [LONG[:10], LONG[100:500], LONG[100:400]]  # the last starts as the one before it
    futures = [lm.submit(prompt, max_new_tokens=2) for prompt in prompts]
    release()
    assert [future.result().tokens for future in futures] == [greedy_tokens(x, 2) for x in prompts]
    assert first.result().tokens == greedy_tokens("held", 4)
    assert [each.parts for each in passes[1:]] == [
        [(4, 1), (0, 10), (0, 245)],
        [(5, 1), (10, 1), (245, 155), (245, 55)],
        [(6, 1), (400, 1), (300, 1)],
    ]


def test_a_pass_that_fails_ends_only_the_request_at_fault(folder):
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 2 * CONTEXT}))  # it has fewer
    with stolon.LanguageModel(folder) as lm:
        first, release = held_at(lm, max_new_tokens=20)
        beyond, last = lm.submit([65] * CONTEXT), lm.submit("abc", max_new_tokens=20)
        release()
        assert isinstance(beyond.exception(), stolon.InputError)
        assert [first.result().tokens, last.result().tokens] == [
            greedy_tokens(x, 20) for x in ("held", "abc")
        ]


@either_decoder
def test_requests_join_between_tokens_and_get_what_they_get_alone(lm):
    requests = [
        (LONG[: 1 + 70 * i], {"seed": i, "temperature": 1, "max_new_tokens": 9 - i}) for i in range(5)
    ]
    alone = [lm.generate(prompt, **settings) for prompt, settings in requests]
    ended = []
    first, release = held_at(lm, max_new_tokens=40)
    futures = [lm.submit(prompt, **settings) for prompt, settings in requests]
    for future in (first, *futures):
        future.add_done_callback(ended.append)
    release()
    assert first.result().tokens == greedy_tokens("held", 40)
    assert [future.result() for future in futures] == alone
    assert set(ended[:5]) == set(futures)


def test_a_cancelled_request_takes_no_further_step(lm, passes):
    future, release = held_at(lm)
    assert future.cancel()
    release()
    assert wait([future], 60).done == {future}
    assert len(passes) == 1


@pytest.mark.parametrize("is_read", [False, True])
def test_a_dropped_stream_is_cancelled(lm, passes, is_read):
    _, release = held_at(lm, max_new_tokens=1)
    stream, last = lm.stream("abc"), lm.submit("z", on_text=(gate := Gate()), max_new_tokens=5)
    release()
    assert gate.reached.wait(60)  # so the stream has had one step
    if is_read:
        assert next(stream) == chr(*greedy_tokens("abc", 1))
    del stream
    gate.opened.set()
    last.result()
    assert sum(len(each.parts) for each in passes) == 1 + 1 + 5


def test_a_request_that_fails_leaves_the_others_alone(lm):
    other, release = held_at(lm, max_new_tokens=5)
    late, broken = lm.submit("a", timeout=0), lm.submit("a", on_text=lambda _: 1 / 0)
    release()
    assert isinstance(late.exception(), stolon.Timeout)
    assert isinstance(broken.exception(), ZeroDivisionError)
    assert other.result().tokens == greedy_tokens("held", 5)
    with pytest.raises(stolon.Timeout):
        list(lm.stream("a", timeout=0))


def test_closing_fails_what_is_in_flight(lm):
    future = lm.submit("a", on_text=lambda _: lm.close())
    assert "closed" in str(future.exception())
    with pytest.raises(stolon.StolonError, match="closed"):
        lm.generate("a")


@pytest.mark.slow
def test_a_process_exits_with_requests_in_flight_and_a_warm_one_imports_little(lm, folder):
    lm.generate("ab", max_new_tokens=2)
    code = f"""
import sys, stolon
assert "tokenizers" not in sys.modules
lm = stolon.LanguageModel({str(folder)!r})
futures = [lm.submit("ab") for _ in range(50)]
lm.generate("ab", max_new_tokens=2)
print(sorted({{"onnx", "jinja2", "llguidance"}} & set(sys.modules)))"""
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True
    )
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_requests_that_come_one_by_one_leave_no_exit_handlers_behind(lm):
    lm.generate("ab", max_new_tokens=1)
    slots = atexit._ncallbacks()  # it counts those that were unregistered too
    for _ in range(20):
        lm.generate("ab", max_new_tokens=1)
        time.sleep(0.002)  # so that the batch's thread ends
    assert atexit._ncallbacks() == slots


def test_a_stop_string_spans_tokens(lm):
    text = bytes(greedy_tokens("abc", 12)).decode()
    start = text.index(stop := text[6:9])
    reply = lm.generate("abc", stop=["never", stop])
    assert (reply.text, len(reply.tokens), reply.finish_reason) == (text[:start], start + 3, "stop")
    assert "".join(lm.stream("abc", stop=stop)) == text[:start]


def test_a_reply_with_no_stated_length_ends_with_the_context(lm):
    reply = lm.generate([65] * (CONTEXT - 3))
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")


def test_a_seed_decides_a_sample(lm):
    texts = [lm.generate("a", temperature=2, seed=seed, max_new_tokens=12).text for seed in (1, 1, -1, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 3


@pytest.mark.parametrize("seed", range(4))
def test_a_reply_keeps_to_its_schema(lm, seed):
    pieces = []
    reply = lm.submit("a", json_schema=PERSON, temperature=5, seed=seed, on_text=pieces.append).result()
    person = json.loads(reply.text)
    assert (list(person), reply.finish_reason, "".join(pieces)) == (["name", "age"], "stop", reply.text)
    assert person["name"] in ("Zoë", "日本")
    assert person["age"] in range(1, 100)


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (b"bytes", {}, "not bytes"),
        ("\ud800", {}, "Unicode"),
        (["a", "b"], {}, "has 'a'"),
        ([1, -1], {}, "has -1"),
        ([VOCABULARY], {}, "from 0 to 263"),
        ([{"role": "user"}], {}, "message 0"),
        ("a" * CONTEXT, {}, "context of 1024"),
        ("ab", {"max_new_tokens": CONTEXT - 1}, "context of 1024"),
        ("a", {"max_tokens": 1}, "did you mean 'max_new_tokens'"),
        ("a", {"max_new_tokens": 0}, "from 1 up"),
        ("a", {"max_new_tokens": 2, "min_new_tokens": 3}, "min_new_tokens is 3"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": 0.5}, "top_k"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"seed": True}, "seed"),
        ("a", {"timeout": -1}, "timeout"),
        ("a", {"json_schema": {"type": "nonsense"}}, "nonsense"),
        ("a", {"json_schema": {"enum": {1}}}, "not JSON"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(lm, passes, prompt, settings, cause):
    with pytest.raises(stolon.InputError, match=cause):
        lm.submit(prompt, **settings)
    assert not passes


def limit_for(folder, prompt, count):
    with (
        stolon.LanguageModel(folder, memory_limit=1, threads=1) as lm,
        pytest.raises(stolon.MemoryLimitError) as caught,
    ):
        lm.submit(prompt, max_new_tokens=count)
    return caught.value.needed_bytes


@either_decoder
def test_requests_wait_for_room_under_the_limit_that_a_refusal_names(folder, passes):
    prompts = [LONG[i : i + 500] for i in range(3)]
    limit = limit_for(folder, prompts[0], 4)
    with stolon.LanguageModel(folder, memory_limit=limit, threads=1) as lm:
        with pytest.raises(stolon.MemoryLimitError, match="too small for a prompt of 500 tokens and 13 more"):
            lm.submit(prompts[0], max_new_tokens=13)  # which takes another page
        first, release = held_at(lm, prompts[0], max_new_tokens=4)
        assert lm._decoder.room() <= limit - 500 * 2 * 16 * 4
        futures = [first, *(lm.submit(prompt, max_new_tokens=4) for prompt in prompts[1:])]
        release()
        assert [future.result().tokens for future in futures] == [greedy_tokens(x, 4) for x in prompts]
    assert [start for each in passes for start, _ in each.parts if start >= 500] == [500, 501, 502] * 3


@either_decoder
def test_a_reply_with_no_stated_length_ends_with_the_limit(folder):
    with stolon.LanguageModel(folder, memory_limit=limit_for(folder, LONG, 100), threads=1) as lm:
        reply = lm.generate(LONG)
    assert reply.finish_reason == "length"
    assert 50 < len(reply.tokens) <= 104  # the last page has room for that many


def test_a_cancelled_request_gives_back_its_room(folder):
    with stolon.LanguageModel(folder, memory_limit="4MiB") as lm:
        future, release = held_at(lm, LONG[:100], max_new_tokens=50)
        assert lm._decoder.room() == (4 << 20) - 128 * 2 * 16 * 4  # only the pages that it has needed so far
        future.cancel()
        release()
        wait([future], 60)
        assert lm._decoder.room() == 4 << 20


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["copying"], indirect=True)
def test_a_model_that_cannot_be_paged_still_runs_in_stages(folder):
    with stolon.LanguageModel(folder, stages=2) as lm:
        assert lm.generate(LONG[:130], max_new_tokens=4).tokens == greedy_tokens(LONG[:130], 4)


@pytest.mark.parametrize(
    "interrupt", [partial(signal.raise_signal, signal.SIGINT), sys.exit], ids=["Ctrl-C", "another handler"]
)
def test_an_interrupted_submit_leaves_nothing_running(lm, passes, interrupt, monkeypatch):
    started, may_run = [], threading.Event()

    def start(thread, start=threading.Thread.start):
        run, thread.run = thread.run, lambda: may_run.wait() and run()
        start(thread)
        started.append(thread)
        if len(started) == 1:
            interrupt()

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        lm.submit("lost", max_new_tokens=50)
    reply = lm.submit("abc", max_new_tokens=50)
    may_run.set()
    for thread in started:
        thread.join()
    assert reply.result(0).tokens == greedy_tokens("abc", 50)
    assert [x.parts for x in passes] == [[(0, 3)], *([(3 + i, 1)] for i in range(49))]


def test_ctrl_c_reaches_a_stream_that_is_joined(lm, monkeypatch):
    """A signal that another thread receives does not end the reader's wait for a piece."""
    forward, lengths, stopped, in_time = lm._decoder.forward, [], threading.Event(), []

    def signalling(extensions):
        lengths.append(len(extensions[0].cache.tokens))
        if len(lengths) == 3:
            is_reading.wait()
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        if len(lengths) == 20:
            in_time.append(stopped.wait(5))
        return forward(extensions)

    def pieces():
        stream = lm.stream("abc", max_new_tokens=30)
        yield next(stream)
        is_reading.set()
        yield from stream

    is_reading = threading.Event()
    monkeypatch.setattr(lm._decoder, "forward", signalling)
    with pytest.raises(KeyboardInterrupt):
        "".join(pieces())
    stopped.set()
    lm.close()
    assert all(in_time)
