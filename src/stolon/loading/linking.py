"""From a model's file and the options of `load`, through its stored programs, to an executor."""

import time
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from stolon.backends import discovery
from stolon.backends.arrays import copies
from stolon.backends.cpu.target import Target, runnable_targets
from stolon.cache import Cache
from stolon.core.errors import InputError
from stolon.core.guards import Bindings
from stolon.core.sizes import parse_size
from stolon.loading.fallbacks import FallbackPolicy
from stolon.loading.programs import CachedPrograms, Programs, Stored
from stolon.loading.sources import ModelLike, open_source
from stolon.memory.regions import Allocator
from stolon.program.program import CPU
from stolon.runtime.calls.binding import move_weights
from stolon.runtime.calls.feeds import check_fed_shapes
from stolon.runtime.calls.local import LocalExecutor
from stolon.runtime.executor.executable import Executable
from stolon.runtime.executor.memory_policy import MemoryPolicy
from stolon.runtime.executor.request import Stop
from stolon.runtime.executor.resources import ModelResources, SharedResources
from stolon.runtime.executor.variants import Variants
from stolon.system import forks
from stolon.system.cores import available_cores
from stolon.system.finalisers import finalise

MOST_THREADS = 1024


def check_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_THREADS):
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")


def new_shared(
    device: discovery.DeviceLike,
    threads: int | None,
    memory_limit: int | str | None,
    allocator: Allocator | None,
) -> SharedResources:
    check_threads(threads)
    if allocator is not None and not (hasattr(allocator, "allocate") and hasattr(allocator, "free")):
        raise InputError("an allocator must have allocate(nbytes, alignment) and free(address)")
    if allocator is not None and discovery.device(device).name != "cpu":
        raise InputError("an allocator serves only the cpu device")
    shared = SharedResources(discovery.device(device), threads or available_cores(), allocator)
    if memory_limit is not None:
        with forks.excluded():
            from stolon.runtime.offload.limit import Limit  # a runtime with no limit starts without it

        shared.limit = Limit(parse_size(memory_limit, "memory_limit"), shared.pool, Cache().folder)
    return shared


def cache_for(shared: SharedResources) -> Cache:
    return Cache(charge=shared.limit.charge_file if shared.limit else None)


def programs_for(
    model: ModelLike,
    shared: SharedResources,
    placement: Mapping[str, discovery.DeviceLike] | None,
    precision: str,
    targets: list[Target] | None = None,
) -> Programs:
    placed = discovery.placed(shared.device, placement, precision)
    source = open_source(model)  # no fork should wait for this, which may be a download
    with forks.excluded():
        programs = Programs(source, cache_for(shared), targets or runnable_targets(precision), (), placed)
        finalise(programs, source.close)
    return programs


def link(
    programs: CachedPrograms,
    name: str,
    shared: SharedResources,
    fallback: bool = True,
    supplied: Collection[int] = (),
    resident: Collection[int] = (),
) -> LocalExecutor:
    with forks.excluded():
        first = next(programs.candidates({}, ()))
        used = {name: discovery.device(name) for name in (CPU, *dict(programs.placement.gpus))}
        resources = ModelResources(name, shared, _memory_policy(shared), supplied, used, resident)
        signature, linker = first.program.signature, _Linker(resources, FallbackPolicy(fallback))
        variants = Variants(
            partial(linker.specialise, programs),
            linker.link(programs, first),
            fixed_types=not any(port.containers for port in signature.inputs),
            check_shapes=partial(check_fed_shapes, signature),
        )
    return LocalExecutor(variants, resources)


class _Linker:
    """Makes a model's stored programs ready to run. They share its resources and its bodies."""

    def __init__(self, resources: ModelResources, policy: FallbackPolicy) -> None:
        self._resources, self._policy = resources, policy
        self._bodies: weakref.WeakValueDictionary[str, Variants] = weakref.WeakValueDictionary()

    def specialise(
        self,
        programs: CachedPrograms,
        bindings: Bindings,
        overridden: tuple[str, ...],
        stop: Stop,
        loaded: Sequence[Executable],
    ) -> Iterator[Executable]:
        start, earlier = time.perf_counter(), [executable.program for executable in loaded]
        for stored in programs.candidates(bindings, overridden, stop):
            if stored.is_new:
                from stolon.loading.stalls import log_stall  # a warm start does without it

                is_plain = isinstance(programs, Programs) and not (programs.objective or programs.decoding)
                seconds = time.perf_counter() - start
                log_stall(self._resources.name, stored.program, earlier, seconds, has_cli=is_plain)
            earlier.append(stored.program)
            yield self.link(programs, stored)

    def link(self, programs: CachedPrograms, stored: Stored) -> Executable:
        program, shared = stored.program, self._resources.shared
        self._policy.review(program.fallback_ops)
        bodies = {}
        for name in program.bodies:
            variants = Variants(partial(self.specialise, programs.of_body(name, program)))
            bodies[name] = self._bodies.setdefault(name, variants)
        executable = Executable(program, stored.entry.places, self._resources, bodies)
        finalise(executable, stored.entry.close)
        if not shared.owns_memory and self._resources.memory.keeps_weights:
            owner = f"the weights of {self._resources.name}"
            move_weights([executable], lambda x: copies(shared.host, shared.pool, x, owner, persistent=True))
        return executable


def _memory_policy(shared: SharedResources) -> MemoryPolicy:
    if shared.limit is None:
        return MemoryPolicy(shared.pool_on)
    from stolon.runtime.offload.policy import OffloadPolicy  # and with it all of the planning

    return OffloadPolicy(shared.pool_on, shared.limit)
