"""A program that is ready to run: its code linked, and its weights in place."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from stolon.backends.cpu.code import LinkedCode
from stolon.backends.cpu.device import Device
from stolon.backends.cpu.segment import SegmentTable
from stolon.backends.layout import LaunchTable
from stolon.cache.packs import Place
from stolon.core.dtypes import OBJECT, Array
from stolon.core.errors import StolonError
from stolon.core.guards import Bindings, GuardFailed
from stolon.core.memo import Memo
from stolon.program.program import CPU, Copy, HostCall, Program, Segment, Step
from stolon.runtime.executor.actors import Behaviour, Region, connect, revealing
from stolon.runtime.executor.copy_actor import CopyActor
from stolon.runtime.executor.direct import Direct
from stolon.runtime.executor.early_outputs import past_all_guards
from stolon.runtime.executor.host_actor import HostActor, first_bindings, shaped
from stolon.runtime.executor.linked_segment import LinkedSegment
from stolon.runtime.executor.request import PLAIN, Prepared, Request, Stop, never
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.scheduler import Run
from stolon.runtime.executor.segment_actor import SegmentActor
from stolon.runtime.executor.sequential import Sequential, is_sequential
from stolon.runtime.executor.state import updating_state

if TYPE_CHECKING:
    from stolon.runtime.executor.gpu_parts import GpuParts

KEPT_VALUES = 64


class Body(Protocol):
    """The `Variants` of a branch or of a loop's body."""

    @property
    def latest(self) -> "Executable": ...
    def loaded(self, stop: Stop) -> Sequence["Executable"]: ...
    def run(self, inputs: Sequence[Array], overridden: tuple[str, ...], request: Request) -> list[Array]: ...
    def forget_shapes(self) -> None: ...


class Executable:
    def __init__(
        self, program: Program, places: Sequence[Place], resources: ModelResources, bodies: Mapping[str, Body]
    ) -> None:
        self.program, self.places, self.bodies, self.resources = program, places, bodies, resources
        self.device = resources.shared.device
        self.stored_weights = [place.mapped() for place in places]
        segments = [step for step in program.steps if isinstance(step, Segment)]
        self.threads = resources.shared.threads(program.driver)
        kernels = {launch.kernel for x in segments if x.device == CPU for launch in x.launches}
        self.code = LinkedCode(program.objects, kernels, self.threads.kernels)
        self._gpus: GpuParts | None = None
        if resources.uses_gpus:
            from stolon.runtime.executor import gpu_parts

            self._gpus = gpu_parts.GpuParts(program, places, resources)
        self.handed_over: dict[int, int] = {}  # slots, with their positions among the outputs
        numbers = {slot: program.slots[slot].weight for slot in self._reads(program.steps)}
        self._weight_numbers = {slot: number for slot, number in numbers.items() if number is not None}
        self._weight_places = {slot: places[number] for slot, number in self._weight_numbers.items()}
        self._first_binds = len([*takewhile(self._binds_an_input, program.steps)])
        # Settled for good, whatever policy comes later, since it decides which outputs are handed over.
        self._has_regions = (
            resources.memory.runs_regions
            and program.outputs is not None
            and not (program.donations or self._gpus)
            and any(map(revealing, program.steps[self._first_binds :]))
        )
        self.use_weights(self.stored_weights)
        resources.memory.link(self)

    def use_weights(self, weights: Sequence[Array]) -> None:
        """Read the weights from these copies. Runs in flight keep the ones that they started with."""
        slots, self.weights = self.program.slots, weights
        self.planner: Any = None  # `offload` keeps its `OffloadPlanner` here, once one has been needed
        texts = {slot: np.array(texts, OBJECT) for slot, texts in self.program.texts.items()}
        typed = {slot: weights[n].view(slots[slot].dtype) for slot, n in self._weight_numbers.items()}
        self._constants = texts | typed
        self._steps = behaviours = [self._behaviour(step, weights) for step in self.program.steps]
        if self._has_regions:
            from stolon.runtime.executor.regions.actor import with_regions  # most models never need it

            behaviours = with_regions(self, behaviours, self._first_binds)
        self._readers = dict(Counter(self._reads(x.step for x in behaviours)))
        self._actors = connect(behaviours)
        # An output is handed over only if a kernel made it; others may share memory with something else.
        made = {slot for x in behaviours if isinstance(x.step, Segment | Region) for slot in x.step.creates}
        outputs = reversed([*enumerate(self.program.output_slots)])
        self.handed_over.update({slot: position for position, slot in outputs if slot in made})
        if self.resources.supplied:
            early = {slot: i for slot, i in self.handed_over.items() if self._readers[slot] == 1}
            for actor in past_all_guards(self._actors):
                if isinstance(actor.behaviour, SegmentActor):
                    actor.behaviour.segment.early = early

    def variants_of(self, body: str, stop: Stop = never) -> Sequence["Executable"]:
        return self.bodies[body].loaded(stop)

    def host_calls(self) -> list[HostCall]:
        """Those that run in Python, here and in the bodies that Python calls."""
        behaviours: list[Any] = [actor.behaviour for actor in self._actors]
        steps = (x.step for x in behaviours if not (isinstance(x.step, Region) and x.is_native()))
        parts = (part for step in steps for part in (step.steps if isinstance(step, Region) else [step]))
        calls = [part for part in parts if isinstance(part, HostCall)]
        bodies = dict.fromkeys(name for call in calls for name in call.bodies)
        return calls + [call for name in bodies for call in self.bodies[name].latest.host_calls()]

    @property
    def segments(self) -> dict[int, LinkedSegment]:
        """By position among the steps."""
        return {i: step.segment for i, step in enumerate(self._steps) if isinstance(step, SegmentActor)}

    @property
    def tables(self) -> list[LaunchTable]:
        return [segment.table for segment in self.segments.values()]

    @property
    def tables_in_use(self) -> list[LaunchTable]:
        return [segment.in_use for segment in self.segments.values() if segment.in_use]

    def revealed_by(self, inputs: Sequence[Array], bindings: Bindings) -> Bindings:
        """With the values of the inputs that the first steps read as sizes."""
        revealed = dict(bindings)
        for bind in self._steps[: self._first_binds]:
            bind.fire(dict(enumerate(inputs)), revealed, PLAIN)
        return revealed

    def with_bodies(self, stop: Stop = never) -> list["Executable"]:
        nested = (part for body in self.bodies.values() for part in body.loaded(stop)[0].with_bodies(stop))
        return [*dict.fromkeys([self, *nested])]

    def tables_with_bindings(self, bindings: Bindings) -> Iterator[tuple[LaunchTable, Bindings]]:
        """Its own segments and its bodies', each with what is known of its sizes before a run."""
        yield from ((table, bindings) for table in self.tables)
        for call in self.program.calls:
            for name, inner in first_bindings(call, bindings):
                yield from self.bodies[name].latest.tables_with_bindings(inner)

    def prepare(self, bindings: Bindings) -> Prepared:
        """A function for inputs of these sizes. Guards after the first may raise `GuardFailed`."""
        run, gpus = self.resources.memory.admission(self, bindings) or self._prepare(bindings), self._gpus
        fed = run if gpus is None else lambda inputs, request: run(gpus.within_reach(inputs), request)
        return updating_state(fed, self.program, bindings) if self.program.donations else fed

    def home_of(self, position: int) -> Device:
        """Where a feed is best put ahead of a run."""
        return self._gpus.home_of(position) if self._gpus else self.resources.shared.host

    def brought(self) -> set[int]:
        """The slots, other than inputs, that lie in memory which every run brings."""
        program, supplied, resident = self.program, self.resources.supplied, self.resources.resident
        if program.specialisation.body:
            return set()
        supplied = [*supplied, *(x.output for x in program.donations if x.in_place)]
        outputs = (slot for slot, position in self.handed_over.items() if position in supplied)
        copies = (x.destination for x in program.steps if isinstance(x, Copy) and x.source in resident)
        return {slot for slot in (*outputs, *copies) if program.slots[slot].device == self.device.name}

    def _prepare(self, bindings: Bindings) -> Prepared:
        """Most models are one segment, perhaps after a look at some inputs, and need no scheduler."""
        outputs, steps, scheduled = self.program.outputs, self._steps, partial(self.run_actors, bindings)
        if outputs is None or not steps or self._gpus:
            return scheduled
        if is_sequential(self.program, bindings):
            return Sequential(self.program, steps, self._constants, self.resources, bindings, scheduled).run
        *binds, segment = steps
        is_alone = len(binds) == self._first_binds and len(self.handed_over) == len(outputs)
        if not (is_alone and isinstance(segment, SegmentActor)):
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

    def _reads(self, steps: Iterable[Step | Region]) -> list[int]:
        return [*(slot for step in steps for slot in step.reads), *self.program.output_slots]

    def _binds_an_input(self, step: Step) -> bool:
        return isinstance(step, HostCall) and step.op == "bind" and step.reads[0] not in self._weight_numbers

    def _explain(self, error: StolonError, actors: list[str]) -> None:
        title = "actors of a body" if self.program.specialisation.body else "actors"
        self.resources.shared.explain(error, {title: actors})

    def run_actors(self, bindings: Bindings, inputs: Sequence[Array], request: Request) -> list[Array]:
        """The long way, which serves every program."""
        arrays, bindings = self._constants | dict(enumerate(inputs)), dict(bindings)
        run = Run(self._actors, self._readers, self.resources.shared, arrays, bindings, request)
        try:
            run.finish()
        except StolonError as error:
            self._explain(error, run.describe())
            raise
        if self.program.outputs is None:
            raise GuardFailed(bindings)
        outputs = enumerate(self.program.outputs)
        return [self._output(i, x.slot, shaped(x, arrays, bindings), request) for i, x in outputs]

    def _output(self, position: int, slot: int, value: Any, request: Request) -> Any:
        memory, is_own = self.resources.memory, self.handed_over.get(slot) == position
        body = self.program.specialisation.body  # whose results nobody writes in place
        if self._gpus and not isinstance(value, np.ndarray):
            return self._gpus.deliver(value, request.out.get(position), is_own or bool(body), request)
        place = self._weight_places.get(slot)
        if place and (copy := memory.weight(value, place, request, is_output=True)) is not value:
            return copy
        if is_own or body:
            return value
        host = self.resources.shared.host
        copy = memory.empty(host, value.shape, value.dtype, "an output", request, is_output=True)
        copy[...] = value
        return copy

    def _behaviour(self, step: Step, weights: Sequence[Array]) -> Behaviour:
        slots, resources, shared = self.program.slots, self.resources, self.resources.shared
        if isinstance(step, HostCall):
            if step.op != "bind":  # now, since a fork or Ctrl-C could cut an import short in a run
                import_module("stolon.ir.primitives")
            bodies = {name: self.bodies[name].run for name in step.bodies}
            return HostActor(step, slots, resources, self._weight_places, bodies)
        if isinstance(step, Copy):
            return CopyActor(step, slots, resources)
        if self._gpus and step.device != CPU:
            return SegmentActor(self._gpus.link(step), slots, self.handed_over, resources)
        link = partial(SegmentTable, code=self.code, thread_pool=self.threads)
        segment = LinkedSegment(link(step, slots, weights), link, shared.host, shared.pool, shared.recorder)
        return SegmentActor(segment, slots, self.handed_over, resources)
