"""A program that is ready to run: its code linked, and its weights in place."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from stolon.backends.cpu.code import Code
from stolon.backends.cpu.segment import SegmentTable
from stolon.core.dims import evaluate
from stolon.core.dtypes import OBJECT, Array
from stolon.core.errors import StolonError
from stolon.core.guards import Facts, Guard, GuardFailed
from stolon.program.program import HostCall, Program, Segment, Step
from stolon.runtime.actors import connect
from stolon.runtime.host_actor import HostActor, shaped
from stolon.runtime.request import Request
from stolon.runtime.resources import Resources
from stolon.runtime.scheduler import Run
from stolon.runtime.segment_actor import SegmentActor

if TYPE_CHECKING:
    from stolon.runtime.variants import Variants

Prepared: TypeAlias = Callable[[Sequence[Array], Request], list[Array]]


class Executable:
    def __init__(
        self,
        program: Program,
        weights: Sequence[Array],
        resources: Resources,
        bodies: Mapping[str, "Variants"],
    ) -> None:
        self.program, self.stored_weights, self.bodies, self._resources = program, weights, bodies, resources
        segments = [step for step in program.steps if isinstance(step, Segment)]
        self._threads = resources.shared.threads(program.driver)
        self._code = Code(
            program.objects, {launch.kernel for segment in segments for launch in segment.launches}
        )
        # An output is handed over only if a kernel made it; others may share memory with something else.
        made, outputs = {slot for segment in segments for slot in segment.creates}, program.outputs or ()
        self._handed_over = {x.slot: i for i, x in reversed(list(enumerate(outputs))) if x.slot in made}
        reads = [slot for step in program.steps for slot in step.reads]
        self._readers = dict(Counter([*reads, *(output.slot for output in outputs)]))
        self.use_weights(weights)

    def use_weights(self, weights: Sequence[Array]) -> None:
        """Read the weights from these copies. Runs in flight keep the ones that they started with."""
        slots = self.program.slots
        texts = {slot: np.array(texts, OBJECT) for slot, texts in self.program.texts.items()}
        numbers = {slot: slots[slot].weight for slot in self._readers}
        self._constants = texts | {
            s: weights[n].view(slots[s].dtype) for s, n in numbers.items() if n is not None
        }
        self._actors = connect([self._behaviour(step, weights) for step in self.program.steps])

    @property
    def tables(self) -> list[SegmentTable]:
        return [actor.behaviour.table for actor in self._actors if isinstance(actor.behaviour, SegmentActor)]

    @property
    def guards(self) -> list[Guard]:
        later = (step.guards for step in self.program.steps if isinstance(step, HostCall))
        return [*self.program.guards, *(guard for guards in later for guard in guards)]

    def with_bodies(self) -> list["Executable"]:
        nested = (part for body in self.bodies.values() for part in body.latest.with_bodies())
        return [*dict.fromkeys([self, *nested])]

    def prepare(self, facts: Facts) -> Prepared:
        """A function for the inputs that `facts` describe. Guards after the first may raise `GuardFailed`."""
        outputs = self.program.outputs
        if len(self._actors) != 1 or outputs is None or len(self._handed_over) != len(outputs):
            return partial(self._run, facts)
        # One segment that makes every output, as most models are: nothing is left to schedule or to look up.
        actor, resources = self._actors[0].behaviour, self._resources
        if not isinstance(actor, SegmentActor):
            return partial(self._run, facts)
        sized, reads, made = (
            actor.sized(facts),
            actor.step.reads,
            [self._handed_over[s] for s in actor.step.creates],
        )
        types = [
            (tuple(evaluate(size, facts) for size in x.shape), self.program.slots[x.slot].dtype)
            for x in outputs
        ]

        def run(inputs: Sequence[Array], request: Request) -> list[Array]:
            if request.out or request.on_device:
                return self._run(facts, inputs, request)
            results = [np.empty(shape, dtype) for shape, dtype in types]
            try:
                actor.launch(
                    sized, (*map(inputs.__getitem__, reads), *map(results.__getitem__, made)), facts, request
                )
            except StolonError as error:
                resources.explain(error, actors=[f"{actor.name}: failed"])
                raise
            return results

        return run

    def _run(self, facts: Facts, inputs: Sequence[Array], request: Request) -> list[Array]:
        arrays, facts = self._constants | dict(enumerate(inputs)), dict(facts)
        Run(self._actors, self._readers, self._resources, arrays, facts, request).finish()
        if self.program.outputs is None:
            raise GuardFailed(facts)
        results = [shaped(output, arrays, facts) for output in self.program.outputs]
        if self.program.recipe.body:  # nothing is ever written in place, so only the user needs copies
            return results
        own = set(self._handed_over.values())
        return [array if position in own else array.copy() for position, array in enumerate(results)]

    def _behaviour(self, step: Step, weights: Sequence[Array]) -> HostActor | SegmentActor:
        if isinstance(step, HostCall):
            return HostActor(step, self._resources, {name: self.bodies[name].run for name in step.bodies})
        table = SegmentTable(step, self.program.slots, weights, self._code, self._threads)
        return SegmentActor(table, self.program.slots, self._handed_over, self._resources)
