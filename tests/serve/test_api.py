"""The `openai` package against a real model. The right answers are what the model gives in Python."""

import json
import os
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import stolon
from benchmarks.stress.serving import running_server, stress
from tests.helpers.servers import PATIENCE, ignore_deprecated_completions, served

CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "café?"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}
pytestmark = ignore_deprecated_completions


@pytest.fixture(scope="module")
def lm(folder):
    with stolon.LanguageModel(folder, threads=1) as lm:
        yield lm


@pytest.fixture(scope="module")
def server(lm):
    with served(lm) as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


def greedy(lm, prompt, **settings):
    return lm.generate(prompt, temperature=0, max_new_tokens=12, **settings)


def counts(usage):
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return usage.prompt_tokens, usage.completion_tokens


def test_nothing_is_compiled_once_it_is_ready(client):
    def programs():
        return sorted(Path(os.environ["STOLON_CACHE_DIR"]).rglob("*"))

    before = programs()
    for prompt in ([5], [5, 6], [7] * 50):
        client.completions.create(prompt=prompt, **GREEDY)
    assert programs() == before != []


def test_health_and_models(client, server):
    assert server.http.get("/health").json() == {"status": "ok"}
    assert list(client.models.list()) == [client.models.retrieve("tiny")]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("owner/other")


def test_a_chat(client, lm):
    raw, reply = client.chat.completions.with_raw_response.create(messages=CHAT, **GREEDY), greedy(lm, CHAT)
    completion = ChatCompletion.model_validate_json(raw.text)  # the client itself checks no shape
    (choice,) = completion.choices
    assert (choice.message.content, choice.finish_reason) == (reply.text, reply.finish_reason)
    assert counts(completion.usage) == (reply.prompt_tokens, len(reply.tokens))


def test_a_streamed_chat(client, lm):
    with client.chat.completions.stream(messages=CHAT, stream_options={"include_usage": True}, **GREEDY) as s:
        chunks = [event.chunk for event in s if event.type == "chunk"]
        (choice,) = s.current_completion_snapshot.choices
    reply = greedy(lm, CHAT)
    assert (choice.message.role, choice.message.content) == ("assistant", reply.text)
    assert [x.choices[0].finish_reason for x in chunks[-3:-1]] == [None, reply.finish_reason]
    assert (chunks[-1].choices, counts(chunks[-1].usage)) == ([], (reply.prompt_tokens, len(reply.tokens)))
    assert len({chunk.id for chunk in chunks}) == 1


def test_a_stream_is_server_sent_events(server):
    response = server.http.post("/v1/chat/completions", json={"messages": CHAT, "stream": True, **GREEDY})
    *events, last, rest = response.text.split("\n\n")
    assert (last, rest) == ("data: [DONE]", "")
    assert response.headers["content-type"].startswith("text/event-stream")
    assert {
        len(ChatCompletionChunk.model_validate_json(x.removeprefix("data: ")).choices) for x in events
    } == {1}


@pytest.mark.parametrize("prompt", ["the cat", [5, 6, 7]])
def test_a_completion(client, lm, prompt):
    raw, reply = client.completions.with_raw_response.create(prompt=prompt, **GREEDY), greedy(lm, prompt)
    assert Completion.model_validate_json(raw.text).choices[0].text == reply.text
    stream = client.completions.create(prompt=prompt, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in stream) == reply.text


def test_several_prompts_with_several_choices_each(client, lm):
    prompts, asked = ["the cat", "a dog sat"], {"model": "tiny", "n": 2, "seed": 7, "temperature": 1.5}
    replies = [lm.generate(x, seed=y, temperature=1.5, max_new_tokens=16) for x in prompts for y in (7, 8)]
    whole, streamed = client.completions.create(prompt=prompts, **asked), [""] * 4
    for chunk in client.completions.create(prompt=prompts, stream=True, **asked):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [x.text for x in whole.choices] == streamed == [x.text for x in replies]
    assert len(set(streamed)) == 4
    read, written = replies[0].prompt_tokens + replies[2].prompt_tokens, sum(len(x.tokens) for x in replies)
    assert counts(whole.usage) == (read, written)


def test_a_stop_string(client, lm):
    text = greedy(lm, "the cat").text
    stop = text[len(text) // 2 :][:2]
    (choice,) = client.completions.create(prompt="the cat", stop=stop, **GREEDY).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client's, as it sends its own object back
def test_a_reply_follows_a_schema_and_can_be_sent_back(client):
    class Verdict(pydantic.BaseModel):
        mood: Literal["glad", "sad"]

    asked = GREEDY | {"max_tokens": 48}
    message = (
        client.chat.completions.parse(messages=CHAT, response_format=Verdict, **asked).choices[0].message
    )
    assert json.loads(message.content) == {"mood": message.parsed.mood}
    assert client.chat.completions.create(messages=[CHAT[1], message, CHAT[1]], **GREEDY).choices
    answer = client.chat.completions.create(messages=CHAT, response_format={"type": "json_object"}, **GREEDY)
    assert answer.choices[0].message.content.startswith("{")


@pytest.mark.parametrize("stream", [False, True])
def test_what_the_model_refuses_is_a_400(client, lm, stream):
    impossible = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}
    for body in (
        {"prompt": [5] * (lm.context_length + 1)},
        {"prompt": [[5], [10**9]]},
        {"prompt": [10**30]},
        {"prompt": []},
        {"repetition_penalty": -1},
        {"response_format": impossible},
    ):
        with pytest.raises(openai.BadRequestError):
            client.completions.create(prompt="the", stream=stream, extra_body=body, **GREEDY)


def test_the_command_finishes_its_replies_on_sigterm_and_logs_nothing(folder, lm):
    with running_server(str(folder), "--threads", "1") as (process, client):
        with pytest.raises(openai.BadRequestError):
            client.completions.create(prompt="secret", echo=True, extra_query={"q": "secret"}, **GREEDY)
        stream = client.completions.create(prompt="secret", stream=True, **GREEDY)
        process.terminate()
        assert "".join(chunk.choices[0].text for chunk in stream) == greedy(lm, "secret").text
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == ("", 0)


@pytest.mark.slow
def test_many_clients_of_which_some_hang_up(folder):
    assert all(stress(str(folder), None, requests=100, clients=16, tokens=16, seed=0))
