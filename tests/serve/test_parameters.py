"""What a request's body asks of the model, and what is refused."""

import json

import pytest

from stolon.serve.errors import ApiError
from stolon.serve.parameters import ChatParameters, TextParameters

HELLO = [{"role": "user", "content": "Hello"}]


def chat(**fields):
    return ChatParameters.parse(json.dumps({"messages": HELLO, **fields}).encode())


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"temperature": None, "user": "me", "tools": [], "logprobs": False, "presence_penalty": 0.0}, {}),
        ({"temperature": 0, "top_p": 0.5, "seed": 0}, {"temperature": 0, "top_p": 0.5, "seed": 0}),
        ({"top_k": 3, "repetition_penalty": 2}, {"top_k": 3, "repetition_penalty": 2}),
        ({"seed": -1, "stop": "ab"}, {"seed": -1, "stop": ["ab"]}),
        ({"max_completion_tokens": 5, "min_tokens": 2}, {"max_new_tokens": 5, "min_new_tokens": 2}),
        ({"max_completion_tokens": 5, "max_tokens": 3}, {"max_new_tokens": 3}),
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": None}}}},
            {"json_schema": {"const": None}},
        ),
    ],
)
def test_settings(fields, settings):
    assert chat(**fields).settings(0) == settings


def test_messages_are_made_plain_for_the_template():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    given = [{"role": "developer", "content": parts}, {"role": "user", "content": "", "name": "Ann"}]
    assert chat(messages=given).prompts() == [[{"role": "system", "content": "a\nb"}, given[1]]]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"5": 100}}, "logit_bias"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": True}, "n"),
        ({"stop": [1]}, "stop[0]"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ],
)
def test_a_refusal_names_the_parameter(fields, param):
    with pytest.raises(ApiError) as refusal:
        chat(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)
    assert param in str(refusal.value)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": [true]}',
        b'{"prompt": [1, "a"]}',
        b'{"prompt": "a", "logprobs": 0}',  # which asks for those of the chosen tokens
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "repetition_penalty": 1e999}',
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_a_bad_body_is_a_400(body):
    with pytest.raises(ApiError) as refusal:
        TextParameters.parse(body)
    assert refusal.value.status == 400


def test_a_byte_order_mark_is_skipped():
    assert TextParameters.parse('\ufeff{"prompt": "é"}\r\n'.encode()).prompts() == ["é"]
