"""One run, from checked feeds to named results. `run`, `submit` and `map` all come through here."""

import copy
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import TYPE_CHECKING, Any

from stolon.backends.arrays import copies
from stolon.core.boxes import unbox
from stolon.core.dtypes import Array
from stolon.core.errors import StolonError
from stolon.core.ports import Signature
from stolon.runtime.calls.destinations import Destinations, position_of
from stolon.runtime.calls.feeds import Fed, Feeder
from stolon.runtime.executor.request import Request, Stop
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.variants import Variants

if TYPE_CHECKING:
    from stolon.runtime.offload.budget import Claim


class Runner:
    def __init__(self, signature: Signature, resources: ModelResources) -> None:
        self.ports, self.resources = signature.outputs, resources
        self.feeder = Feeder(signature, resources.uses_gpus)
        self._shared, self._names = resources.shared, [port.name for port in self.ports]
        self._contained = [position for position, port in enumerate(self.ports) if port.containers]

    def run(
        self,
        variants: Variants,
        fed: Fed,
        outputs: Sequence[str] | None,
        request: Request,
        destinations: Destinations | None,
    ) -> dict[str, Any]:
        start, trace, name = time.monotonic(), self._shared.host.trace, self.resources.name
        self._shared.recorder.events.append((start, name, "began a run"))
        values: list[Any] = []
        try:
            wanted = None if outputs is None else self.selected(outputs)
            if destinations:
                request = request._replace(out=destinations.direct(fed[0]), on_device=destinations.on_device)
            values = variants.run(*fed, request)
            for position in self._contained:
                values[position] = _owned(unbox(values[position]))
            if destinations:
                destinations.deliver(values, self._shared)
            if trace:
                trace.span("run", name, int(start * 1e9), model=name)
            if wanted is not None:
                return dict(zip(wanted, map(values.__getitem__, map(self._names.index, wanted)), strict=True))
            return dict(zip(self._names, values))  # noqa: B905  (a keyword costs a twentieth of a small run)
        except BaseException as error:
            del variants, fed, values
            self._shared.recorder.record(name, f"ended with {type(error).__name__}")
            drop_frames(error)
            raise

    def make_room(
        self, variants: Variants, fed: Fed, copied: Sequence[Array], stop: Stop, queue: object = None
    ) -> "Claim | None":
        """Under a limit, wait until part of a batch may be uploaded, for a stream or for a `queue`."""
        if self._shared.limit is None:
            return None
        sufficient = partial(variants.sufficient_memory, *fed, stop)
        return self._shared.limit.admit_batch(copied, sufficient, queue, stop)

    def upload(self, variants: Variants, arrays: Mapping[int, Array], claim: "Claim | None") -> list[Array]:
        """Copy feeds, given by their positions, to the devices that read them."""
        start, shared, slots = time.monotonic_ns(), self._shared, dict(arrays)
        homes = {position: variants.latest.home_of(position) for position in arrays}
        for device in set(homes.values()):
            group = {position: array for position, array in arrays.items() if homes[position] is device}
            owner = f"a batch for {self.resources.name}"
            made = copies(device, shared.pool_on(device), [*group.values()], owner, claim=claim)
            slots.update(zip(group, made, strict=True))
            if device is shared.host and (trace := device.trace):
                trace.span("copy", f"copy to {device}", start, bytes=sum(x.nbytes for x in made))
        return list(slots.values())

    def selected(self, outputs: Sequence[str]) -> list[str]:
        names = [outputs] if isinstance(outputs, str) else outputs
        return [self._names[i] for i in sorted({position_of(name, self.ports) for name in names})]


def _owned(content: Any) -> Any:
    """A sequence's arrays may be feeds, weights or views of one another."""
    return [copy.copy(item) for item in content] if isinstance(content, list) else content


def drop_frames(error: BaseException) -> None:
    """Whoever keeps an error must not keep the run's memory, which Stolon's frames refer to.

    Even a cleared frame holds its closure, so Ctrl-C and errors that explain themselves lose those frames.
    """
    if not isinstance(error, StolonError | CancelledError | KeyboardInterrupt):
        traceback.clear_frames(error.__traceback__)
        return
    link: BaseException | None = error
    while link is not None and not _was_caught_by_the_caller(link):
        link.__traceback__, link = None, link.__cause__ or link.__context__


def _was_caught_by_the_caller(error: BaseException) -> bool:
    catcher = error.__traceback__
    module = "stolon" if catcher is None else catcher.tb_frame.f_globals.get("__name__", "")
    return bool(module.partition(".")[0] != "stolon")
