"""A server on a thread of this process, and a model whose replies the test writes."""

import queue
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

import openai
import pytest

from stolon import Reply
from stolon.serve.access import AccessPolicy
from stolon.serve.server import HttpServer

PATIENCE = 30  # seconds, after which a wait is taken for a hang
# The client warns at each call of /v1/completions.
ignore_deprecated_completions = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


class Served(NamedTuple):
    client: openai.OpenAI
    http: openai.DefaultHttpxClient  # for requests that the client would not make
    server: HttpServer


@contextmanager
def served(lm, key=None, max_requests=8, max_request_bytes=4096):
    access, ready = AccessPolicy("127.0.0.1", key), Future()
    limits = {"max_requests": max_requests, "max_request_bytes": max_request_bytes}
    server = HttpServer(lm, access, on_ready=ready.set_result, **limits)
    with access.listen(0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            url = ready.result(PATIENCE)
            with openai.DefaultHttpxClient(base_url=url.removesuffix("v1"), trust_env=False) as http:
                options = {"api_key": key or "unused", "max_retries": 0, "timeout": PATIENCE}
                yield Served(openai.OpenAI(base_url=url, http_client=http, **options), http, server)
        finally:
            server.should_exit = True
            thread.join()


class HeldReply(Future):
    def __init__(self, prompt, on_text, settings):
        super().__init__()
        self.prompt, self.write, self.settings = prompt, on_text, settings

    def finish(self, text):
        self.set_result(Reply(text=text, tokens=[1], finish_reason="stop", prompt_tokens=1))


class HeldModel:
    """It finishes nothing by itself, so a test decides what is under way at each moment."""

    name = "held"

    def __init__(self):
        self._replies = queue.Queue()

    def generate(self, prompt, **settings):
        pass

    def submit(self, prompt, *, on_text=None, **settings):
        self._replies.put(reply := HeldReply(prompt, on_text, settings))
        return reply

    def next_reply(self):
        return self._replies.get(timeout=PATIENCE)
