"""A loaded model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from stolon.backends.cpu.streams import Stream
from stolon.core.errors import InputError, StolonError
from stolon.core.ports import Port, Signature
from stolon.runtime.calls.batches import run_batches
from stolon.runtime.calls.binding import BoundMemory, as_bytes, weight_bytes
from stolon.runtime.calls.destinations import Destinations
from stolon.runtime.calls.futures import RunFuture
from stolon.runtime.calls.runner import Runner, drop_frames
from stolon.runtime.calls.summary import Summary, summarise, workspace_sizes
from stolon.runtime.executor.request import PLAIN, Request, Stop, after, check_timeout
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.variants import Variants, describe
from stolon.system.interrupts import deferred

Feeds = Mapping[str, Any]


class Model:
    """Made by `stolon.load` or `Runtime.load`. Any number of threads may run it at once."""

    def __init__(
        self,
        signature: Signature,
        variants: Variants,
        resources: ModelResources,
        on_close: Callable[[], object],
    ) -> None:
        self._signature, self._resources, self._on_close = signature, resources, on_close
        self._variants: Variants | None = variants
        self._runner, self._binding = Runner(signature, resources), BoundMemory(resources)
        self._feeder = self._runner.feeder

    @property
    def inputs(self) -> list[Port]:
        return list(self._signature.inputs)

    @property
    def outputs(self) -> list[Port]:
        return list(self._signature.outputs)

    def run(
        self,
        feeds: Feeds,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        on_device: bool = False,
    ) -> dict[str, Any]:
        """The outputs by name, in the graph's order. They are the caller's, and `feeds` is never written.

        `out` gives arrays or tensors to write outputs into. `on_device` makes the others tensors.
        """
        request, destinations = PLAIN if timeout is None else Request(after(timeout)), None
        if out is not None or on_device:
            destinations = Destinations(self._signature.outputs, out, on_device)
            for tensor in destinations.tensors:
                for event in tensor._uses.pending():
                    event.synchronize()
        fed = self._feeder.check(feeds)  # `next_inputs`, less a call that a small run would notice
        if self._signature.counter:
            fed = self._feeder.count(fed)
        return self._runner.run(self._variants or self._open(), fed, outputs, request, destinations)

    def submit(
        self,
        feeds: Feeds,
        stream: Stream | None = None,
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        out: Mapping[str, Any] | None = None,
        on_device: bool = False,
    ) -> Future[dict[str, Any]]:
        """`run`, in its turn on a stream. Arrays are copied now, and tensors are read then."""
        future = RunFuture()
        if stream is None:
            stream = self._resources.shared.device.default_stream
        try:
            check_stream(stream)
            destinations = Destinations(self._signature.outputs, out, on_device)
            future.start(self._runner, self._open(), feeds, outputs, destinations, stream, after(timeout))
        except StolonError as error:
            future.fail(error)
        except KeyboardInterrupt as error:
            future.cancel()  # which the caller never gets
            drop_frames(error)
            raise
        return future

    def map(
        self, batches: Iterable[Feeds], prefetch: int = 2, timeout: float | None = 300
    ) -> Iterator[dict[str, Any]]:
        """Run each batch, while a thread prepares up to `prefetch` more. `timeout` is the wait for one."""
        if not isinstance(prefetch, int) or prefetch < 1:
            raise InputError(f"prefetch must be a whole number from 1 up, not {prefetch!r}")
        if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
            raise InputError(f"batches must be an iterable of feeds, not {type(batches).__name__}")
        check_timeout(timeout)
        return self._map(batches, prefetch, timeout)

    def summary(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Summary:
        """What a run on inputs of these shapes needs. A free size that is not given is taken as 1."""
        stand_ins, overridden = self._feeder.stand_ins(shapes or {})
        bindings, variants = describe(stand_ins), self._open()
        executable = variants.choose(bindings, overridden) if shapes else variants.latest
        self._binding.promise(executable, bindings)
        limit = self._resources.shared.limit
        return summarise(executable, bindings, limit.budget.limit if limit else None)

    def bind(self, *, weights: Any = None, workspace: Any = None) -> None:
        """Use the caller's memory, sized by `summary` and aligned to 64 bytes, until the next `bind`."""
        if self._resources.shared.limit:
            raise InputError("a model under a memory_limit places its own memory, so it cannot be bound")
        if self._resources.uses_gpus:
            raise InputError("only a model that runs on the CPU alone can be bound to the caller's memory")
        executable = self._open().latest
        if workspace is not None:
            least, _ = workspace_sizes(executable, describe(self._feeder.stand_ins({})[0]))
            workspace = as_bytes(workspace, "workspace", least)
        if weights is not None:
            weights = as_bytes(weights, "buffer for weights", weight_bytes(executable.with_bodies()))
        self._binding.bind(self._open(), weights, workspace)

    @deferred()
    def close(self) -> None:
        """Frees the model's memory once runs in flight have ended. Results stay valid."""
        if self._variants is not None:
            self._variants = None
            self._binding.release()
            self._on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _map(
        self, batches: Iterable[Feeds], prefetch: int, timeout: float | None
    ) -> Iterator[dict[str, Any]]:
        return run_batches(self._runner, self._open, batches, prefetch, timeout)

    def _run_until(self, feeds: Feeds, outputs: Sequence[str] | None, stop: Stop) -> dict[str, Any]:
        return self._runner.run(self._open(), self._feeder.next_inputs(feeds), outputs, Request(stop), None)

    def _open(self) -> Variants:
        if self._variants is None:
            raise StolonError("the model is closed")
        return self._variants


def check_stream(stream: object) -> Stream:
    if not isinstance(stream, Stream):
        raise InputError(f"a stream is made by a device's stream(), and is no {type(stream).__name__}")
    return stream
