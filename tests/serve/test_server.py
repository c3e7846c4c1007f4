"""Access, limits, hang-ups and stopping, with a model that the tests hold still."""

import json
import socket
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from unittest.mock import Mock

import openai
import pytest

import stolon
from tests.helpers.cli import assert_refused, invoke
from tests.helpers.servers import PATIENCE, HeldModel, ignore_deprecated_completions, served

ASK = {"model": "held", "prompt": "secret"}
pytestmark = ignore_deprecated_completions


@pytest.fixture(scope="module")
def lm():
    return HeldModel()


@pytest.fixture(scope="module")
def server(lm):
    with served(lm, max_requests=2) as server:
        yield server


def error_of(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


def connect(server):
    return HTTPConnection("127.0.0.1", server.http.base_url.port, timeout=PATIENCE)


def assert_cancelled(reply):
    with pytest.raises(CancelledError):
        reply.result(PATIENCE)


@pytest.mark.parametrize("host", ["localhost", "LocalHost:80", "127.0.0.1:8000", "[::1]", "[::1]:8000"])
def test_this_machines_names_are_accepted(server, host):
    assert server.http.get("/v1/models", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        *({"Host": x} for x in ("site.example", "localhost.site.example:80", "127.0.0.1.example", "0.0.0.0")),
        *({"Origin": x} for x in ("https://site.example", "http://localhost:3000", "null")),
    ],
    ids=str,
)
def test_with_no_key_a_web_page_is_refused(server, headers):
    assert error_of(server.http.post("/v1/completions", json=ASK, headers=headers)) == (403, None)
    assert error_of(server.http.get("/v1/models", headers=headers)) == (403, None)


def test_a_key_is_needed_for_all_but_health(lm):
    with served(lm, key="sesame") as (client, http, _):
        assert client.models.list(extra_headers={"Host": "site.example"}).data
        assert http.get("/health").status_code == 200
        for wrong in (b"", b"sesame", b"Bearer sesam", b"Basic sesame", "Bearer é".encode()):
            headers = {"Authorization": wrong} if wrong else {}
            assert error_of(http.get("/v1/models", headers=headers)) == (401, "invalid_api_key")
            for path in ("/v1/completions", "/v1/chat/completions"):
                assert error_of(http.post(path, json=ASK, headers=headers)) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--host", "::"], "needs --api-key"),
        (["--api-key", ""], "--api-key must be"),
        (["--max-request-size", "big"], "--max-request-size"),
    ],
)
def test_bad_flags_are_refused_before_it_listens_or_loads(flags, cause, capfd, monkeypatch):
    monkeypatch.delenv("STOLON_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", Mock(side_effect=AssertionError))
    assert_refused(invoke(capfd, "serve", "absent", *flags), cause)


def test_a_port_in_use_is_refused_before_it_loads(server, capfd):
    assert_refused(invoke(capfd, "serve", "absent", "--port", str(server.http.base_url.port)), "in use")


def test_unknown_paths_methods_and_models(server):
    assert error_of(server.http.post("/v1/embeddings")) == (404, None)
    assert error_of(server.http.get("/docs")) == (404, None)
    assert error_of(server.http.get("/v1/completions")) == (405, None)
    assert error_of(server.http.post("/v1/completions", json=ASK | {"model": "x"})) == (
        404,
        "model_not_found",
    )


@pytest.mark.parametrize(
    "wrap", [bytes, lambda body: iter([body[:3000], body[3000:]])], ids=["sized", "chunked"]
)
def test_a_body_past_the_limit_is_a_413(server, wrap):
    assert error_of(server.http.post("/v1/completions", content=wrap(b" " * 4096))) == (400, None)
    assert error_of(server.http.post("/v1/completions", content=wrap(b" " * 4097))) == (
        413,
        "request_too_large",
    )


def test_a_client_that_sends_a_huge_body_still_reads_its_413(server):
    assert error_of(server.http.post("/v1/completions", content=b" " * 20_000_000))[0] == 413


def test_a_full_queue_is_a_429_until_a_reply_ends(server, lm):
    create = server.client.completions.create
    with pytest.raises(openai.BadRequestError, match="3 replies"):
        create(**ASK, n=3)
    with create(**ASK, n=2, stream=True):
        first, second = lm.next_reply(), lm.next_reply()
        with pytest.raises(openai.RateLimitError):
            create(**ASK)
        assert server.http.get("/health").status_code == 200
        first.finish("")
        with create(**ASK, stream=True):
            third = lm.next_reply()
    assert_cancelled(second)
    assert_cancelled(third)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_the_reply(server, lm, stream):
    connection = connect(server)
    connection.request("POST", "/v1/completions", json.dumps(ASK | {"stream": stream}))
    reply = lm.next_reply()
    assert not reply.done()
    connection.close()
    assert_cancelled(reply)


def test_a_refused_prompt_cancels_the_others_of_its_request(server, lm, monkeypatch):
    first = HeldModel().submit("a")
    monkeypatch.setattr(lm, "submit", Mock(side_effect=[first, stolon.MemoryLimitError("too long")]))
    with pytest.raises(openai.BadRequestError, match="too long"):
        server.client.completions.create(model="held", prompt=["a", "b"])
    assert first.cancelled()


def test_a_failure_reaches_the_client_and_its_message_stays_out_of_the_log(server, lm, caplog):
    with ThreadPoolExecutor(1) as pool:
        whole = pool.submit(server.client.completions.create, **ASK)
        lm.next_reply().set_exception(stolon.DeviceError("lost secret"))
        with pytest.raises(openai.InternalServerError, match="lost secret"):
            whole.result()
    stream, reply = server.client.completions.create(**ASK, stream=True), lm.next_reply()
    reply.write("so far\n\n\u2028")
    assert next(stream).choices[0].text == "so far\n\n\u2028"
    reply.set_exception(stolon.DeviceError("lost secret"))
    with pytest.raises(openai.APIError, match="lost secret"):
        next(stream)
    assert caplog.text.count("DeviceError") == 2
    assert "secret" not in caplog.text


def test_replies_that_outlast_the_grace_end_in_an_error(lm, monkeypatch):
    monkeypatch.setattr("stolon.serve.server.GRACE_SECONDS", 0)
    with served(lm) as (client, _, server), ThreadPoolExecutor(1) as pool:
        stream = client.completions.create(**ASK, stream=True)
        whole = pool.submit(client.completions.create, **ASK)
        replies = lm.next_reply(), lm.next_reply()
        server.handle_exit(15, None)
        with pytest.raises(openai.APIError, match="stopping"):
            next(stream)
        assert whole.exception().status_code == 503
    assert all(reply.cancelled() for reply in replies)


def test_a_second_signal_stops_it_though_a_client_is_stalled(lm, monkeypatch, caplog):
    monkeypatch.setattr("stolon.serve.server.GRACE_SECONDS", 10 * PATIENCE)
    with served(lm) as running, closing(connect(running)) as stalled:
        stalled.request("POST", "/v1/completions", "{", {"Content-Length": "50"})
        running.http.get("/health")  # by when it has read that
        loop = running.server.servers[0].get_loop()
        for _ in range(2):
            loop.call_soon_threadsafe(running.server.handle_exit, 15, None)
        with pytest.raises(ConnectionError):
            stalled.getresponse()
    assert not caplog.text
