"""Who may use the server: whoever has the key, or with no key, programs on this machine but no web page."""

import hmac
import re
import socket
from dataclasses import dataclass, field
from ipaddress import ip_address

from fastapi import Request

from stolon.core.errors import InputError
from stolon.serve.errors import ApiError


@dataclass(frozen=True)
class AccessPolicy:
    host: str
    key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.key is not None and not re.fullmatch("[!-~]+", self.key):
            raise InputError("--api-key must be one or more printable ASCII characters, with no spaces")

    def listen(self, port: int) -> socket.socket:
        try:
            family, *_, address = socket.getaddrinfo(self.host, port, type=socket.SOCK_STREAM)[0]
        except (socket.gaierror, UnicodeError) as error:
            raise InputError(f"--host {self.host!r} is no address or known name: {error}") from error
        if self.key is None and not _is_loopback(str(address[0])):
            raise InputError(f"--host {self.host} is open to other machines, so it needs --api-key")
        listener = socket.create_server(address, family=family)
        # Connections inherit it. asyncio sets it only for its own listeners, and tokens would wait for ACKs.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    async def check_source(self, request: Request) -> None:
        """A browser adds Origin to a page's POST. A page whose own name resolves here shows in Host."""
        if self.key is not None:
            return
        if "origin" in request.headers:
            raise ApiError(
                403, "a server with no --api-key refuses web pages, and this request has an Origin"
            )
        name = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
        if name not in ("localhost", self.host.lower()) and not _is_loopback(name):
            raise ApiError(403, "a server with no --api-key needs a Host of localhost or a loopback address")

    async def check_key(self, request: Request) -> None:
        if self.key is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.key.encode()):
            message = "the API key is wrong or missing: send `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key")


def _is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return False
