"""Starts and stops the server. uvicorn installs the handlers of SIGTERM and Ctrl-C."""

import asyncio
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from stolon import LanguageModel
from stolon.serve.access import AccessPolicy
from stolon.serve.endpoints import make_app
from stolon.serve.request_queue import RequestQueue

GRACE_SECONDS = 5  # with the time to close, under the ten that Docker waits before it kills
_LINGER_SECONDS = 0.5  # after that, for clients to read their errors


class HttpServer(uvicorn.Server):
    """`on_ready` is given the base URL, once the model is warm and requests are answered."""

    def __init__(
        self,
        lm: LanguageModel,
        access: AccessPolicy,
        *,
        max_requests: int,
        max_request_bytes: int,
        on_ready: Callable[[str], None],
    ) -> None:
        lm.generate("Hello there", min_new_tokens=3, max_new_tokens=3)  # a prompt's pass, and decoding's
        self._queue, self._on_ready = RequestQueue(lm, max_requests), on_ready
        config = uvicorn.Config(
            make_app(lm.name, self._queue, access, max_request_bytes),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # a URL may hold a prompt or a key
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port, *_ = self.servers[0].sockets[0].getsockname()
        self._on_ready(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own raises the signal again at the end, which would leave the model unclosed."""
        if self.should_exit:  # a second signal ends the grace
            asyncio.get_running_loop().call_soon_threadsafe(self._end_requests)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._end_requests)
        await super().shutdown(sockets)

    def _end_requests(self) -> None:
        self._queue.close()
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
