"""The executor of a model in this process. Stages' workers and the trainer run their programs with it too."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from stolon.backends.arrays import copies
from stolon.backends.cpu.streams import Stream
from stolon.core.boxes import unbox
from stolon.core.dtypes import Array
from stolon.core.errors import InputError, Timeout
from stolon.memory.arrays import lease_of
from stolon.program.program import CPU
from stolon.runtime.calls.binding import BoundMemory, as_bytes, weight_bytes
from stolon.runtime.calls.data_queue import queued
from stolon.runtime.calls.destinations import Destinations
from stolon.runtime.calls.executor import Executor, Wanted
from stolon.runtime.calls.feeds import Fed, Feeds
from stolon.runtime.calls.futures import RunFuture
from stolon.runtime.calls.summary import Summary, summarise, workspace_sizes
from stolon.runtime.calls.tracebacks import drop_frames
from stolon.runtime.executor.request import PLAIN, Request, Stop, never
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.variants import Variants, describe


class LocalExecutor(Executor):
    def __init__(self, variants: Variants, resources: ModelResources) -> None:
        super().__init__(variants.latest.program.signature, resources.shared, resources.uses_gpus)
        self.variants, self.resources, self._binding = variants, resources, BoundMemory(resources)
        self._contained = [i for i, port in enumerate(self.signature.outputs) if port.containers]

    def run(
        self, fed: Fed, wanted: Wanted, request: Request, destinations: Destinations | None
    ) -> dict[str, Any]:
        """`submit` and `map` come through here too."""
        start, trace, name = time.perf_counter(), self.shared.host.trace, self.resources.name
        self.shared.recorder.events.append((start, name, "began a run"))
        inputs, overridden = fed
        try:
            if destinations:
                request = request._replace(out=destinations.direct(inputs), on_device=destinations.on_device)
            values = self.variants.run(inputs, overridden, request)
            for position in self._contained:
                values[position] = _owned(unbox(values[position]))
            results = self._deliver(values, wanted, destinations)
            if trace:
                trace.span("run", name, int(start * 1e9), model=name)
            return results
        except BaseException as error:
            self.shared.recorder.record(name, f"ended with {type(error).__name__}")
            values, results = [], {}  # this frame cannot be cleared, so it lets go by itself
            del self, fed, inputs
            drop_frames(error)
            raise

    def submit(
        self,
        future: RunFuture,
        feeds: Feeds,
        wanted: Wanted,
        stop: Stop,
        destinations: Destinations,
        stream: Stream,
    ) -> None:
        """Tensors stay where they are, unread for now, and arrays are copied to the device."""
        tensors = self.feeder.tensors(feeds)
        # One that has to be downloaded is left to the feeder, which waits for it.
        memory = {
            name: x._memory for name, x in tensors.items() if self.resources.uses_gpus or x.device.name == CPU
        }
        arrays, overridden = fed = self.feeder.next_inputs({**feeds, **memory})
        leases = {lease_of(array) for array in memory.values()}
        copied = {position: array for position, array in enumerate(arrays) if lease_of(array) not in leases}
        uploaded = iter(self.upload(copied, self.make_room(fed, [*copied.values()], stop)))
        fed = [array if lease_of(array) in leases else next(uploaded) for array in arrays], overridden
        work = partial(self._run_in_turn, fed, wanted, destinations, stream.priority)
        future.enqueue(work, stream, tensors.values(), destinations.tensors, stop)

    def map(
        self, if_open: Callable[[], Self], batches: Iterable[Feeds], prefetch: int, timeout: float | None
    ) -> Iterator[dict[str, Any]]:
        """The iterator does not refer to `self`, or it would keep a closed model's memory."""
        feeder, identity = self.feeder, object()

        def prepare(feeds: Feeds) -> tuple[int, Callable[[], Fed]]:
            arrays, overridden = fed = feeder.check(feeds)
            nbytes, claim = sum(x.nbytes for x in arrays), if_open().make_room(fed, arrays, never, identity)
            return nbytes, lambda: (if_open().upload(dict(enumerate(arrays)), claim), overridden)

        def run(fed: Fed) -> dict[str, Any]:
            # It is counted only now, since a batch that was fetched ahead may never run.
            return if_open().run(feeder.count(fed), None, PLAIN, None)

        return queued(batches, prepare, run, self.resources.name, self.resources.shared, prefetch, timeout)

    def summary(self, stand_ins: Fed, specialise: bool, reserved: int = 0) -> Summary:
        """`reserved` bytes of any limit are in use beside the run."""
        bindings, limit = describe(stand_ins[0]), self.shared.limit
        executable = self.variants.choose(bindings, stand_ins[1]) if specialise else self.variants.latest
        self._binding.promise(executable, bindings)
        summary = summarise(executable, bindings, max(limit.budget.limit - reserved, 0) if limit else None)
        return replace(summary, min_memory_bytes=summary.min_memory_bytes + reserved)

    def bind(self, weights: Any, workspace: Any) -> None:
        if self.shared.limit:
            raise InputError("a model under a memory_limit places its own memory, so it cannot be bound")
        if self.resources.uses_gpus:
            raise InputError("only a model that runs on the CPU alone can be bound to the caller's memory")
        executable = self.variants.latest
        if workspace is not None:
            least, _ = workspace_sizes(executable, describe(self.feeder.stand_ins({})[0]))
            workspace = as_bytes(workspace, "workspace", least)
        if weights is not None:
            weights = as_bytes(weights, "buffer for weights", weight_bytes(executable.with_bodies()))
        self._binding.bind(self.variants, weights, workspace)

    def close(self) -> None:
        self._binding.release()

    def make_room(self, fed: Fed, copied: Sequence[Array], stop: Stop, queue: object = None) -> object:
        """Under a limit, waits until part of a batch may be uploaded, and gives the claim for `upload`."""
        return self.resources.memory.admit_batch(
            partial(self.variants.choose_for, *fed, stop), fed[0], copied, queue, stop
        )

    def upload(self, arrays: Mapping[int, Array], claim: object) -> list[Array]:
        """Copy feeds, given by their positions, to the devices that read them."""
        start, shared, slots = time.perf_counter_ns(), self.shared, dict(arrays)
        homes = {position: self.variants.latest.home_of(position) for position in arrays}
        for device in set(homes.values()):
            group = {position: array for position, array in arrays.items() if homes[position] is device}
            owner = f"a batch for {self.resources.name}"
            made = copies(device, shared.pool_on(device), [*group.values()], owner, claim=claim)
            slots.update(zip(group, made, strict=True))
            if device is shared.host and (trace := device.trace):
                trace.span("copy", f"copy to {device}", start, bytes=sum(x.nbytes for x in made))
        return list(slots.values())

    def _run_in_turn(
        self, fed: Fed, wanted: Wanted, destinations: Destinations, priority: int, stop: Stop
    ) -> dict[str, Any]:
        try:
            stop()
        except Timeout as error:
            self.resources.shared.explain(
                error, {"actors": ["none fired: the run was waiting for its stream"]}
            )
            raise
        with self.shared.host.priority_gate.running(priority):
            return self.run(fed, wanted, Request(stop, priority, queued=True), destinations)


def _owned(content: Any) -> Any:
    """A sequence's arrays may be feeds, weights or views of one another."""
    return [item.copy() for item in content] if isinstance(content, Sequence) else content
