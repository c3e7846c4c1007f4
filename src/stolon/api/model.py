"""A loaded model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from stolon.backends.cpu.streams import Stream
from stolon.core.errors import InputError, StolonError
from stolon.core.ports import Port
from stolon.runtime.calls.destinations import Destinations, positions_of
from stolon.runtime.calls.executor import Executor, Wanted
from stolon.runtime.calls.feeds import Feeds
from stolon.runtime.calls.futures import RunFuture
from stolon.runtime.calls.local import LocalExecutor
from stolon.runtime.calls.summary import Summary
from stolon.runtime.calls.tracebacks import drop_frames
from stolon.runtime.executor.request import PLAIN, Deadline, Request, Stop, check_timeout, never
from stolon.runtime.executor.variants import Variants
from stolon.system.interrupts import deferred


class Model:
    """Made by `stolon.load` or `Runtime.load`. Any number of threads may run it at once."""

    def __init__(self, executor: Executor, on_close: Callable[[], object] = lambda: None) -> None:
        # No run keeps it in a variable, since an error's traceback would then keep its memory.
        self._executor: Executor | None = executor
        self._signature, self._feeder, self._on_close = executor.signature, executor.feeder, on_close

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
        request, destinations = PLAIN if timeout is None else Request(Deadline(timeout)), None
        if out is not None or on_device:
            destinations = Destinations(self._signature.outputs, out, on_device)
            for tensor in destinations.tensors:
                for event in tensor._uses.copy():
                    event.synchronize()
        fed = self._feeder.check(feeds)  # `next_inputs`, less a call that a small run would notice
        if self._signature.counter:
            fed = self._feeder.count(fed)
        wanted = None if outputs is None else self._wanted(outputs)
        return (self._executor or self._open()).run(fed, wanted, request, destinations)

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
        try:
            if stream is None:
                stream = self._open().shared.device.default_stream
            elif not isinstance(stream, Stream):
                raise InputError(
                    f"a stream is made by a device's stream(), and is no {type(stream).__name__}"
                )
            destinations = Destinations(self._signature.outputs, out, on_device)
            stop = never if timeout is None else Deadline(timeout)
            self._open().submit(future, feeds, self._wanted(outputs), stop, destinations, stream)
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
        return self._open().map(self._open, batches, prefetch, timeout)

    def summary(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Summary:
        """What a run on inputs of these shapes needs. A free size that is not given is taken as 1."""
        return self._open().summary(self._feeder.stand_ins(shapes or {}), specialise=bool(shapes))

    def bind(self, *, weights: Any = None, workspace: Any = None) -> None:
        """Use the caller's memory, sized by `summary` and aligned to 64 bytes, until the next `bind`."""
        self._open().bind(weights, workspace)

    @deferred()
    def close(self) -> None:
        """Frees the model's memory or workers once runs in flight have ended. Results stay valid."""
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.close()
            del executor
            self._on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_until(
        self, feeds: Feeds, outputs: Sequence[str] | None, stop: Stop, into: Destinations | None = None
    ) -> dict[str, Any]:
        return self._open().run(self._feeder.next_inputs(feeds), self._wanted(outputs), Request(stop), into)

    def _wanted(self, outputs: Sequence[str] | None) -> Wanted:
        return None if outputs is None else positions_of(outputs, self._signature.outputs)

    def _open(self) -> Executor:
        if self._executor is None:
            raise StolonError("the model is closed")
        return self._executor

    def _variants(self) -> Variants:
        """For tools that look inside the programs."""
        if not isinstance(executor := self._open(), LocalExecutor):
            raise InputError("this needs the model in one process, so load it without stages")
        return executor.variants
