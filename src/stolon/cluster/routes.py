"""Where each edge's messages go. The table is in the owner, and workers reach it by their control channel."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Routes(Protocol):
    """Routes and addresses are both text. Neither method waits for another node."""

    def register(self, addresses: Mapping[str, str]) -> None: ...

    def look_up(self, routes: Sequence[str]) -> Mapping[str, str]:
        """The addresses of those that are registered so far."""


class RouteTable:
    """For one start of the workers: after a restart, its addresses are stale. Any thread may use it."""

    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}

    def register(self, addresses: Mapping[str, str]) -> None:
        self._addresses.update(addresses)

    def look_up(self, routes: Sequence[str]) -> dict[str, str]:
        return {route: self._addresses[route] for route in routes if route in self._addresses}

    def all(self) -> dict[str, str]:
        return dict(self._addresses)
