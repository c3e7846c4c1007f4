"""What a `Model` delegates to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeAlias

from stolon.backends.cpu.streams import Stream
from stolon.core.ports import Signature
from stolon.runtime.calls.destinations import Destinations
from stolon.runtime.calls.feeds import Fed, Feeder, Feeds
from stolon.runtime.calls.futures import RunFuture
from stolon.runtime.calls.summary import Summary
from stolon.runtime.executor.request import Request, Stop
from stolon.runtime.executor.resources import SharedResources

Wanted: TypeAlias = Sequence[int] | None  # the positions of the outputs to return, in order, unless all are


class Executor(ABC):
    """Runs a model, in this process or in stages. Its `Model` has checked the arguments.

    A model lets go of its executor when it is closed, so the memory goes with the last run that refers to it.
    """

    def __init__(self, signature: Signature, shared: SharedResources, uses_gpus: bool = False) -> None:
        self.signature, self.shared, self.feeder = signature, shared, Feeder(signature, uses_gpus)
        self._names = [port.name for port in signature.outputs]

    @abstractmethod
    def run(
        self, fed: Fed, wanted: Wanted, request: Request, destinations: Destinations | None
    ) -> dict[str, Any]: ...

    @abstractmethod
    def submit(
        self,
        future: RunFuture,
        feeds: Feeds,
        wanted: Wanted,
        stop: Stop,
        destinations: Destinations,
        stream: Stream,
    ) -> None:
        """Copies the arrays among the feeds, and enqueues `future`."""

    @abstractmethod
    def map(
        self, if_open: Callable[[], Self], batches: Iterable[Feeds], prefetch: int, timeout: float | None
    ) -> Iterator[dict[str, Any]]:
        """`if_open` gives this executor for each batch, or raises once its model is closed."""

    @abstractmethod
    def summary(self, stand_ins: Fed, specialise: bool) -> Summary:
        """Unless it is to `specialise`, it describes a variant that is loaded already."""

    @abstractmethod
    def bind(self, weights: Any, workspace: Any) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Called once, with Ctrl-C put off. Runs in flight still finish."""

    def _deliver(
        self, values: list[Any], wanted: Wanted, destinations: Destinations | None
    ) -> dict[str, Any]:
        if destinations:
            destinations.deliver(values, self.shared)
        if wanted is None:
            return dict(zip(self._names, values))  # noqa: B905  (a keyword costs a twentieth of a small run)
        return {self._names[position]: values[position] for position in wanted}
