"""A loaded model."""

import copy
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any, Self

from stolon.api import binding
from stolon.api.destinations import Destinations, position_of
from stolon.api.feeds import Fed, Feeder
from stolon.api.futures import RunFuture
from stolon.api.summary import Summary, summarise
from stolon.backends.cpu.streams import Stream
from stolon.core.boxes import unbox
from stolon.core.errors import InputError, StolonError
from stolon.core.ports import Port, Signature
from stolon.memory.arrays import copies
from stolon.runtime.data_queue import DataQueue
from stolon.runtime.request import PLAIN, Request, Stop, after
from stolon.runtime.resources import Resources
from stolon.runtime.variants import Variants, describe
from stolon.runtime.workspaces import BoundWorkspace

Feeds = Mapping[str, Any]


class Model:
    """Made by `stolon.load` or `Runtime.load`. Any number of threads may run it at once."""

    def __init__(
        self, signature: Signature, variants: Variants, resources: Resources, on_close: Callable[[], object]
    ) -> None:
        self._signature, self._resources, self._on_close = signature, resources, on_close
        self._variants: Variants | None = variants
        self._feeder, self._shared = Feeder(signature), resources.shared
        self._output_names = [port.name for port in signature.outputs]
        self._contained = {port.name for port in signature.outputs if port.containers}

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
        destinations = None
        if out or on_device:
            destinations = Destinations(self._signature.outputs, out, on_device)
            for tensor in destinations.tensors:
                tensor._settled()
        request = PLAIN if timeout is None else Request(after(timeout))
        return self._run(self._feeder.take(feeds), outputs, request, destinations)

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
        stream, future = stream or self._shared.device.default_stream, RunFuture()
        try:
            variants, destinations = self._open(), Destinations(self._signature.outputs, out, on_device)
            tensors = self._feeder.tensors(feeds)
            arrays, overridden = self._feeder.take(
                {**feeds, **{name: x._memory for name, x in tensors.items()}}
            )
            resident = {id(tensor._memory) for tensor in tensors.values()}
            uploaded = iter(self._upload([array for array in arrays if id(array) not in resident]))
            fed = [array if id(array) in resident else next(uploaded) for array in arrays], overridden
        except StolonError as error:
            future.fail(error)
            return future
        precedence, priority = self._shared.device.precedence, stream.priority

        def work(stop: Stop) -> dict[str, Any]:
            with precedence.running(priority):
                return self._run(fed, outputs, Request(stop, priority), destinations, variants)

        for tensor in (*tensors.values(), *destinations.tensors):
            stream.wait(tensor._pending)
        stream.enqueue(partial(future.fulfil, work, after(timeout)))
        for tensor in destinations.tensors:
            tensor._busy_until(stream.record())
        return future

    def map(
        self, batches: Iterable[Feeds], prefetch: int = 2, timeout: float | None = 300
    ) -> Iterator[dict[str, Any]]:
        """Run each batch, while a thread prepares up to `prefetch` more. `timeout` is the wait for one."""
        if not isinstance(prefetch, int) or prefetch < 1:
            raise InputError(f"prefetch must be a whole number from 1 up, not {prefetch!r}")
        return self._map(batches, prefetch, timeout)

    def summary(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Summary:
        """What a run on inputs of these shapes needs. A free size that is not given is taken as 1."""
        stand_ins, overridden = self._feeder.stand_ins(shapes or {})
        facts, variants = describe(stand_ins), self._open()
        return summarise(variants.choose(facts, overridden) if shapes else variants.latest, facts)

    def bind(self, *, weights: Any = None, workspace: Any = None) -> None:
        """Use the caller's memory, sized by `summary` and aligned to 64 bytes, until the next `bind`."""
        needs, parts = self.summary(), self._open().latest.with_bodies()
        if workspace is not None:
            workspace = binding.as_bytes(workspace, "workspace", needs.workspace_bytes)
        if weights is not None:
            binding.copy_weights(parts, binding.as_bytes(weights, "buffer for weights", needs.weight_bytes))
            for variants in (self._open(), *(body for part in parts for body in part.bodies.values())):
                variants.forget_shapes()
        if workspace is not None:
            self._resources.workspaces = BoundWorkspace(workspace)

    def close(self) -> None:
        """Frees the model's memory once runs in flight have ended. Results stay valid."""
        if self._variants is not None:
            self._variants = None
            self._on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        fed: Fed,
        outputs: Sequence[str] | None,
        request: Request,
        destinations: Destinations | None = None,
        variants: Variants | None = None,
    ) -> dict[str, Any]:
        wanted = None if outputs is None else self._selected(outputs)
        if destinations:
            request = request._replace(out=destinations.direct(fed[0]), on_device=destinations.on_device)
        start, trace = time.monotonic(), self._shared.device.trace
        self._shared.recorder.events.append((start, self._resources.name, "began a run"))
        try:
            values: list[Any] = (variants or self._open()).run(*fed, request)
        except BaseException as error:
            del fed, variants
            traceback.clear_frames(
                error.__traceback__
            )  # whoever keeps the error must not keep the run's memory
            raise
        if destinations:
            destinations.deliver(values, self._shared)
        results = dict(zip(self._output_names, values))  # noqa: B905  (a keyword costs a twentieth of a small run)
        for name in self._contained:  # a sequence's arrays may be feeds, weights or views of one another
            content = unbox(results[name])
            results[name] = [copy.copy(x) for x in content] if isinstance(content, list) else content
        if trace:
            trace.span("run", self._resources.name, int(start * 1e9), model=self._resources.name)
        return results if wanted is None else {name: results[name] for name in wanted}

    def _map(
        self, batches: Iterable[Feeds], prefetch: int, timeout: float | None
    ) -> Iterator[dict[str, Any]]:
        def prepare(feeds: Feeds) -> tuple[int, Callable[[], Fed]]:
            arrays, overridden = self._feeder.take(feeds)
            return sum(array.nbytes for array in arrays), lambda: (self._upload(arrays), overridden)

        with closing(DataQueue(batches, prepare, prefetch)) as queue:
            while (results := self._run_next(queue, timeout)) is not None:
                yield results

    def _run_next(self, queue: DataQueue[Fed], timeout: float | None) -> dict[str, Any] | None:
        start, depth = time.monotonic_ns(), len(queue)
        try:
            if (fed := queue.get(timeout)) is None:
                return None
            if trace := self._shared.device.trace:
                trace.span("wait", "wait for data", start, depth=depth, model=self._resources.name)
            return self._run(fed, None, PLAIN)
        except StolonError as error:
            if error is not queue.failure:
                self._resources.explain(error, queue=queue.history())
            raise
        finally:
            fed = None

    def _upload(self, arrays: list[Any]) -> list[Any]:
        start = time.monotonic_ns()
        slots = copies(self._shared.pool, arrays, f"a batch for {self._resources.name}")
        if trace := self._shared.device.trace:
            trace.span("copy", f"copy to {self._shared.device}", start, bytes=sum(x.nbytes for x in arrays))
        return slots

    def _open(self) -> Variants:
        if self._variants is None:
            raise StolonError("the model is closed")
        return self._variants

    def _selected(self, outputs: Sequence[str]) -> list[str]:
        names = [outputs] if isinstance(outputs, str) else outputs
        return [
            self._output_names[i]
            for i in sorted({position_of(name, self._signature.outputs) for name in names})
        ]
