"""The text of a soak: language models and their server, which meet new requests in every round."""

import http.client
import json
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from itertools import count, product
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import numpy as np

import stolon
from benchmarks.stress.mixed_runs import HANG_SECONDS
from benchmarks.stress.soak_work import must_raise
from stolon.generate.paged_decoder import CHUNK
from stolon.serve.access import AccessPolicy
from stolon.serve.server import HttpServer

tiny = import_module("tests.helpers.language_models")  # by name, which keeps mypy out of the untyped tests

LONGEST_PROMPT, LONG_REPLY = 600, 300
NEAR_TIE = 1e-3  # between two logits, either of which rounding may make the larger
CLIENTS = 6


class GenerationWork:
    """Each of `settings` is options of `load`, and the first is served. A wrong reply is an `AssertionError`.

    A token is a byte, and every text is ASCII.
    """

    def __init__(self, settings: list[Mapping[str, Any]], seed: int) -> None:
        self._settings, self._dice, self._rounds = settings, np.random.default_rng(seed), count()
        self._open = ExitStack()
        keep = self._open.enter_context
        self._folder = tiny.tiny_folder(keep(TemporaryDirectory()))
        self._models = [keep(stolon.LanguageModel(self._folder, **each)) for each in settings]
        self._port, self._clients = keep(_served(self._models[0])), keep(ThreadPoolExecutor(CLIENTS))
        self.results = 0

    def close(self) -> None:
        self._open.close()

    def fill_the_caches(self) -> None:
        """With a pass of each length after each number of whole chunks. The rounds would take long."""
        for lm, known in product(self._models, range(0, tiny.CONTEXT, CHUNK)):
            for length in range(1, CHUNK):
                prompt = [0] * known + [length] * length
                self._check(prompt, lm.generate(prompt, max_new_tokens=1).text, 1)

    def do_a_round(self) -> None:
        number = next(self._rounds)
        for lm in self._models:
            self._share_a_prefix(lm)
            self._give_up(lm)
            self._follow_a_schema(lm)
        self._ask_the_server()
        self._load_and_close(number)

    def _share_a_prefix(self, lm: stolon.LanguageModel) -> None:
        """The prompts' lengths give most passes a new shape."""
        prefix, sampling = self._text(LONGEST_PROMPT - 250), {"temperature": 1, "seed": self._number(2**32)}
        prompts = [prefix + self._text(250) for _ in range(8)]
        for prompt in prompts[:4]:
            self._check(prompt, lm.generate(prompt, max_new_tokens=2).text, 2)
        alone = lm.generate(prompts[0], max_new_tokens=4, **sampling)
        lengths = [self._number(6) for _ in prompts[4:]]
        futures = [lm.submit(x, max_new_tokens=n) for x, n in zip(prompts[4:], lengths, strict=True)]
        assert lm.generate(prompts[0], max_new_tokens=4, **sampling) == alone
        for prompt, future, length in zip(prompts[4:], futures, lengths, strict=True):
            self._check(prompt, future.result().text, length)

    def _give_up(self, lm: stolon.LanguageModel) -> None:
        prompt = self._text(LONGEST_PROMPT)
        cancelled = lm.submit(self._text(LONGEST_PROMPT), max_new_tokens=LONG_REPLY)
        self._check(prompt, next(lm.stream(prompt, max_new_tokens=LONG_REPLY)), 1)
        cancelled.cancel()
        must_raise(stolon.Timeout, lambda: lm.generate(prompt, max_new_tokens=LONG_REPLY, timeout=0.001))
        must_raise(stolon.InputError, lm.submit, [tiny.VOCABULARY])
        self._check(prompt, "".join(lm.stream(prompt, max_new_tokens=3)), 3)

    def _follow_a_schema(self, lm: stolon.LanguageModel) -> None:
        key, least = self._text(4), self._number(900)
        fields = {key: {"type": "integer", "minimum": least, "maximum": least + 50}}
        schema = {"type": "object", "properties": fields, "required": [key], "additionalProperties": False}
        reply = lm.generate(_chat(self._text(40)), json_schema=schema, max_new_tokens=40)
        ((name, value),) = json.loads(reply.text).items()
        assert (name, reply.finish_reason) == (key, "stop"), (schema, reply)
        assert least <= value <= least + 50, (schema, reply)
        self.results += 1

    def _ask_the_server(self) -> None:
        text, asked = self._text(200), self._clients.submit
        prompts = [self._text(LONGEST_PROMPT) for _ in range(4)]
        long, short = {"max_tokens": LONG_REPLY}, {"max_tokens": 4}
        answers: list[tuple[str | list[int], int, Future[str]]] = [
            (prompts[0], 4, asked(self._whole, {"prompt": prompts[0], **short})),
            (prompts[1], 4, asked(self._streamed, {"prompt": prompts[1], **short}, 4)),
            (prompts[2], 2, asked(self._streamed, {"prompt": prompts[2], **long}, 2)),
            (_templated(text), 4, asked(self._whole, {"messages": _chat(text), **short})),
        ]
        hang_ups = [asked(self._hang_up, {"prompt": prompts[3], **long}, unsent) for unsent in (0, 5)]
        for prompt, length, answer in answers:
            self._check(prompt, answer.result(), length)
        for each in hang_ups:
            each.result()
        with self._sent({"prompt": text, "max_tokens": tiny.CONTEXT}) as connection:
            assert connection.getresponse().status == 400

    def _whole(self, fields: dict[str, Any]) -> str:
        with self._sent(fields) as connection:
            (choice,) = json.load(connection.getresponse())["choices"]
        return str(choice["message"]["content"] if "messages" in fields else choice["text"])

    def _streamed(self, fields: dict[str, Any], length: int) -> str:
        """It hangs up once it has that many characters."""
        with self._sent(fields | {"stream": True}) as connection, connection.getresponse() as response:
            events, text = (line.removeprefix(b"data:") for line in response if line.strip()), ""
            while len(text) < length:
                text += json.loads(next(events))["choices"][0]["text"]
        return text

    def _hang_up(self, fields: dict[str, Any], unsent: int) -> None:
        with self._sent(fields, unsent):
            pass

    @contextmanager
    def _sent(self, fields: dict[str, Any], unsent: int = 0) -> Iterator[http.client.HTTPConnection]:
        body = json.dumps(fields | {"temperature": 0}).encode()
        path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, HANG_SECONDS)) as connection:
            connection.request("POST", path, body[: len(body) - unsent], {"Content-Length": str(len(body))})
            yield connection

    def _load_and_close(self, number: int) -> None:
        turn, setting = divmod(number, len(self._settings))
        options, prompt = self._settings[setting], self._text(100)
        if turn % (20 if "stages" in options else 2) == 0:  # stages take seconds to start
            with stolon.LanguageModel(self._folder, **options) as lm:
                self._check(_templated(prompt), lm.generate(_chat(prompt), max_new_tokens=2).text, 2)
                self._follow_a_schema(lm)
                in_flight = lm.submit(prompt, max_new_tokens=LONG_REPLY)
            assert in_flight.done()
            must_raise(stolon.StolonError, lm.submit, prompt)

    def _number(self, most: int) -> int:
        return int(self._dice.integers(most)) + 1

    def _text(self, longest: int) -> str:
        return self._dice.integers(ord("a"), ord("z") + 1, self._number(longest), np.uint8).tobytes().decode()

    def _check(self, prompt: str | list[int], text: str, length: int) -> None:
        tokens = list(prompt.encode() if isinstance(prompt, str) else prompt)
        assert len(text) == length, (prompt, text)
        for token in text.encode():
            logits = tiny.next_logits(tokens)
            assert logits[token] > logits.max() - NEAR_TIE, (prompt, text)
            tokens.append(token)
        self.results += 1


def _chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _templated(text: str) -> list[int]:
    return [tiny.TURN, *f"user\n{text}".encode(), tiny.END, *b"\n", tiny.TURN, *b"assistant\n"]


@contextmanager
def _served(lm: stolon.LanguageModel) -> Iterator[int]:
    """Gives a port of loopback. If the server lost the place of a client that hung up, it would soon fill."""
    access, ready = AccessPolicy("127.0.0.1"), Future[str]()
    limits = {"max_requests": 4 * CLIENTS, "max_request_bytes": 4096}
    server = HttpServer(lm, access, on_ready=ready.set_result, **limits)
    with access.listen(0) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            yield urlsplit(ready.result(HANG_SECONDS)).port or 0
        finally:
            server.should_exit = True
            thread.join()
