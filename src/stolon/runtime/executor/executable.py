"""A program that is ready to run: its code linked, and its weights in place."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from stolon.backends.cpu.code import LinkedCode
from stolon.backends.cpu.device import Device
from stolon.backends.cpu.segment import SegmentTable
from stolon.backends.cpu.threads import ThreadPool
from stolon.backends.layout import LaunchTable
from stolon.cache.packs import Place
from stolon.core.dtypes import OBJECT, Array
from stolon.core.errors import StolonError
from stolon.core.guards import Bindings, Guard, GuardFailed
from stolon.core.memo import Memo, cached_property
from stolon.program.program import CPU, Copy, HostCall, Program, Segment, Slot, Step
from stolon.runtime.executor.actors import Behaviour, connect
from stolon.runtime.executor.direct import Direct, Prepared
from stolon.runtime.executor.early_outputs import past_all_guards
from stolon.runtime.executor.host_actor import HostActor, first_bindings, shaped
from stolon.runtime.executor.request import PLAIN, Request, Stop, never
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.scheduler import Run
from stolon.runtime.executor.segment_actor import SegmentActor
from stolon.system import forks

if TYPE_CHECKING:
    from stolon.runtime.executor.gpu_parts import GpuParts
    from stolon.runtime.executor.variants import Variants
    from stolon.runtime.offload.planning.plans import OffloadPlan, OffloadPlanner

KEPT_VALUES = 64


class Executable:
    def __init__(
        self,
        program: Program,
        places: Sequence[Place],
        resources: ModelResources,
        bodies: Mapping[str, "Variants"],
    ) -> None:
        self.program, self._places, self.bodies, self._resources = program, places, bodies, resources
        self.device = resources.shared.device
        self.stored_weights = [place.mapped() for place in places]
        segments = [step for step in program.steps if isinstance(step, Segment)]
        self._threads = resources.shared.threads(program.driver)
        kernels = {launch.kernel for x in segments if x.device == CPU for launch in x.launches}
        self._code = LinkedCode(program.objects, kernels, self._threads.kernels)
        self._gpus: GpuParts | None = None
        if resources.uses_gpus:
            from stolon.runtime.executor import gpu_parts

            self._gpus = gpu_parts.GpuParts(program, places, resources)
        # An output is handed over only if a kernel made it; others may share memory with something else.
        made, outputs = {slot for segment in segments for slot in segment.creates}, program.outputs or ()
        self._handed_over = {x.slot: i for i, x in reversed(list(enumerate(outputs))) if x.slot in made}
        reads = [slot for step in program.steps for slot in step.reads]
        self._readers = dict(Counter([*reads, *(output.slot for output in outputs)]))
        self.use_weights(self.stored_weights)

    def use_weights(self, weights: Sequence[Array]) -> None:
        """Read the weights from these copies. Runs in flight keep the ones that they started with."""
        slots = self.program.slots
        texts = {slot: np.array(texts, OBJECT) for slot, texts in self.program.texts.items()}
        numbers = {slot: slots[slot].weight for slot in self._readers}
        self._constants = texts | {
            s: weights[n].view(slots[s].dtype) for s, n in numbers.items() if n is not None
        }
        self._steps = [self._behaviour(step, weights) for step in self.program.steps]
        self._actors = connect(self._steps)
        if self._resources.supplied:
            early = {slot: i for slot, i in self._handed_over.items() if self._readers[slot] == 1}
            for actor in past_all_guards(self._actors):
                if isinstance(actor.behaviour, SegmentActor):
                    actor.behaviour.early = early

    @property
    def tables(self) -> list[LaunchTable[Any]]:
        return [step.table for step in self._steps if isinstance(step, SegmentActor)]

    @property
    def tables_in_use(self) -> list[LaunchTable[Any]]:
        return self.tables

    @cached_property
    def planner(self) -> "OffloadPlanner":
        with forks.excluded():
            from stolon.runtime.offload.planning.plans import (
                OffloadPlanner,  # a run with no limit never needs it
            )
            from stolon.runtime.offload.planning.segments import SegmentPlanner

        link = partial(_link, self._code, self._threads, self._gpus)
        segments = {
            position: SegmentPlanner(step.table, self.program.slots, self._places, link)
            for position, step in enumerate(self._steps)
            if isinstance(step, SegmentActor)
        }
        body_need = partial(_least_of_bodies, self.bodies)
        return OffloadPlanner(self.program, segments, self._handed_over, body_need, self._brought())

    def plan(self, bindings: Bindings, room: int) -> "OffloadPlan | None":
        inner = self.with_bodies()[1:] if self.bodies else ()
        weights = sum(x.weight_bytes for part in inner for x in part.planner.segments.values())
        return self.planner.plan(bindings, room, weights)

    def revealed_by(self, inputs: Sequence[Array], bindings: Bindings) -> Bindings:
        """With the values of the inputs that the first steps read as sizes."""
        revealed = dict(bindings)
        for bind in takewhile(lambda x: self._binds_an_input(x.step), self._steps):
            bind.fire(dict(enumerate(inputs)), revealed, PLAIN)
        return revealed

    @property
    def guards(self) -> list[Guard]:
        later = (step.guards for step in self.program.steps if isinstance(step, HostCall))
        return [*self.program.guards, *(guard for guards in later for guard in guards)]

    def with_bodies(self, stop: Stop = never) -> list["Executable"]:
        nested = (part for body in self.bodies.values() for part in body.load_any(stop).with_bodies(stop))
        return [*dict.fromkeys([self, *nested])]

    def tables_with_bindings(self, bindings: Bindings) -> Iterator[tuple[LaunchTable[Any], Bindings]]:
        """Its own segments and its bodies', each with what is known of its sizes before a run."""
        yield from ((table, bindings) for table in self.tables)
        for step in self.program.steps:
            if isinstance(step, HostCall) and step.bodies:
                for name, inner in zip(step.bodies, first_bindings(step, bindings), strict=True):
                    yield from self.bodies[name].latest.tables_with_bindings(inner)

    def prepare(self, bindings: Bindings) -> Prepared:
        """A function for inputs of these sizes. Guards after the first may raise `GuardFailed`."""
        run, gpus = self._prepare(bindings), self._gpus
        return run if gpus is None else lambda inputs, request: run(gpus.within_reach(inputs), request)

    def home_of(self, position: int) -> Device:
        """Where a feed is best put ahead of a run."""
        return self._gpus.home_of(position) if self._gpus else self._resources.shared.host

    def _brought(self) -> set[int]:
        """The slots, other than inputs, that lie in memory which every run brings."""
        program, supplied, resident = self.program, self._resources.supplied, self._resources.resident
        if program.specialisation.body:
            return set()
        outputs = (slot for slot, position in self._handed_over.items() if position in supplied)
        copies = (x.destination for x in program.steps if isinstance(x, Copy) and x.source in resident)
        return {slot for slot in (*outputs, *copies) if program.slots[slot].device == self.device.name}

    def _prepare(self, bindings: Bindings) -> Prepared:
        """Most models are one segment, perhaps after a look at some inputs, and need no scheduler."""
        outputs, steps, scheduled = self.program.outputs, self._steps, partial(self._run, bindings)
        if outputs is None or not steps or self._gpus or len(self._handed_over) != len(outputs):
            return scheduled
        *binds, segment = steps
        if not isinstance(segment, SegmentActor) or not all(self._binds_an_input(x.step) for x in binds):
            return scheduled

        def direct(revealed: Bindings) -> Prepared:
            return Direct(segment, outputs, revealed, scheduled, self._explain).run

        if not binds:
            return direct(bindings)
        slots = [bind.step.reads[0] for bind in binds]
        by_values: Memo[tuple[bytes, ...], Prepared] = Memo(KEPT_VALUES)

        def run(inputs: Sequence[Array], request: Request) -> list[Array]:
            values = tuple([inputs[slot].tobytes() for slot in slots])
            return by_values.get(values, lambda: direct(self.revealed_by(inputs, bindings)))(inputs, request)

        return run

    def _binds_an_input(self, step: Step) -> bool:
        return isinstance(step, HostCall) and step.op == "bind" and step.reads[0] not in self._constants

    def _explain(self, error: StolonError, actors: list[str]) -> None:
        self._resources.explain(
            error, {"actors of a body" if self.program.specialisation.body else "actors": actors}
        )

    def _run(self, bindings: Bindings, inputs: Sequence[Array], request: Request) -> list[Array]:
        arrays, bindings = self._constants | dict(enumerate(inputs)), dict(bindings)
        run = Run(self._actors, self._readers, self._resources.shared, arrays, bindings, request)
        try:
            run.finish()
        except StolonError as error:
            self._explain(error, run.describe())
            raise
        if self.program.outputs is None:
            raise GuardFailed(bindings)
        return self._results(arrays, bindings, request)

    def _results(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> list[Array]:
        results = [shaped(output, arrays, bindings) for output in self.program.outputs or ()]
        own = set(self._handed_over.values())
        for position, result in enumerate(results):
            if not isinstance(result, np.ndarray):
                results[position] = self._from_gpu(result, position, request)
            elif (
                position not in own and not self.program.specialisation.body
            ):  # only the user writes in place
                results[position] = result.copy()
        return results

    def _from_gpu(self, result: Any, position: int, request: Request) -> Any:
        assert self._gpus is not None
        is_own = self._handed_over.get((self.program.outputs or ())[position].slot) == position
        return self._gpus.deliver(result, request.out.get(position), is_own, request)

    def _behaviour(self, step: Step, weights: Sequence[Array]) -> Behaviour:
        if isinstance(step, HostCall):
            if step.op != "bind":  # now, since a fork or Ctrl-C could cut an import short in a run
                import_module("stolon.ir.interpreter")
            return HostActor(step, self._resources, {name: self.bodies[name].run for name in step.bodies})
        if not isinstance(step, Segment) or step.device != CPU:
            assert self._gpus is not None
            return self._gpus.actor(step, self._handed_over)
        table = SegmentTable(step, self.program.slots, weights, self._code, self._threads)
        return SegmentActor(table, self.program.slots, self._handed_over, self._resources)


def _link(
    code: LinkedCode, threads: ThreadPool, gpus: "GpuParts | None", segment: Segment, slots: Sequence[Slot]
) -> LaunchTable[Any]:
    """A segment that offloading has rearranged, and that names no weight any more."""
    if gpus and segment.device != CPU:
        return gpus.table(segment, slots, {})
    return SegmentTable(segment, slots, (), code, threads)


def _least_of_bodies(bodies: Mapping[str, "Variants"], step: HostCall, bindings: Bindings) -> int:
    inner = zip(step.bodies, first_bindings(step, bindings), strict=True)
    return max(bodies[name].latest.planner.least(known) for name, known in inner)
