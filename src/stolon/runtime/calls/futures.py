"""A run on a stream."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from stolon.backends.cpu.streams import Stream
from stolon.core.errors import Timeout
from stolon.memory.arrays import lease_of
from stolon.program.program import CPU
from stolon.runtime.calls.destinations import Destinations
from stolon.runtime.calls.feeds import Fed
from stolon.runtime.calls.runner import Runner, drop_frames
from stolon.runtime.calls.tensor import Tensor
from stolon.runtime.executor.request import Request, Stop, never
from stolon.runtime.executor.variants import Variants
from stolon.system.interrupts import deferred
from stolon.system.waits import SturdyFuture


class RunFuture(SturdyFuture[dict[str, Any]]):
    """It stays cancellable until the run has ended; a cancelled run stops at the next check.

    It lets go of the run's memory before it completes, so that whoever waited for it finds that free.
    """

    _started = False
    _work: Callable[[Stop], dict[str, Any]] | None = None

    def running(self) -> bool:
        return self._started and not self.done()

    @deferred()
    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._work = None
        return cancelled

    def fail(self, error: BaseException) -> None:
        self._work = None
        drop_frames(error)
        if self.set_running_or_notify_cancel():
            self.set_exception(error)

    def start(
        self,
        runner: Runner,
        variants: Variants,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None,
        destinations: Destinations,
        stream: Stream,
        deadline: Stop,
    ) -> None:
        wanted = None if outputs is None else runner.selected(outputs)
        read = runner.feeder.tensors(feeds)
        fed = _resident(runner, variants, feeds, read, deadline)
        work = partial(_run, runner, variants, fed, wanted, destinations, stream.priority)
        self.enqueue(work, stream, read.values(), destinations.tensors, deadline)

    @deferred()
    def enqueue(
        self,
        work: Callable[[Stop], dict[str, Any]],
        stream: Stream,
        read: Collection[Tensor],
        written: Collection[Tensor],
        deadline: Stop = never,
    ) -> None:
        self._work = work
        for tensor in read:
            stream.wait(tensor._uses.write)
        for tensor in written:
            for event in tensor._uses.pending():
                stream.wait(event)
        done = stream.enqueue(partial(self._fulfil, deadline))
        for tensor in read:
            tensor._uses.add(done, writes=False)
        for tensor in written:
            tensor._uses.add(done, writes=True)

    def _fulfil(self, deadline: Stop) -> None:
        def stop() -> None:
            if self.cancelled():
                raise CancelledError
            deadline()

        self._started, work, self._work = True, self._work, None
        try:
            if work is None:
                raise CancelledError
            result = work(stop)
        except BaseException as error:
            del work
            self.fail(error)
        else:
            del work
            if self.set_running_or_notify_cancel():
                self.set_result(result)


def _resident(
    runner: Runner, variants: Variants, feeds: Mapping[str, Any], tensors: Mapping[str, Tensor], stop: Stop
) -> Fed:
    """Tensors stay where they are, unread for now, and arrays are copied to the device."""
    memory = {name: tensor._memory for name, tensor in tensors.items()}
    for name in () if runner.resources.uses_gpus else [x for x in tensors if tensors[x].device.name != CPU]:
        del memory[name]  # it has to be downloaded, which waits for it
    arrays, overridden = runner.feeder.next_inputs({**feeds, **memory})
    leases = {lease_of(array) for array in memory.values()}
    copied = {position: array for position, array in enumerate(arrays) if lease_of(array) not in leases}
    claim = runner.make_room(variants, (arrays, overridden), [*copied.values()], stop)
    uploaded = iter(runner.upload(variants, copied, claim))
    return [array if lease_of(array) in leases else next(uploaded) for array in arrays], overridden


def _run(
    runner: Runner,
    variants: Variants,
    fed: Fed,
    outputs: Sequence[str] | None,
    destinations: Destinations,
    priority: int,
    stop: Stop,
) -> dict[str, Any]:
    try:
        stop()
    except Timeout as error:
        runner.resources.explain(error, {"actors": ["none fired: the run was waiting for its stream"]})
        raise
    with runner.resources.shared.host.priority_gate.running(priority):
        return runner.run(variants, fed, outputs, Request(stop, priority, queued=True), destinations)
