"""From stored programs to a model."""

import weakref
from collections.abc import Callable, Collection, Iterator
from functools import partial

from stolon.api import binding
from stolon.api.devices import device
from stolon.api.fallbacks import FallbackPolicy
from stolon.api.feeds import check_fed_shapes
from stolon.api.model import Model
from stolon.api.programs import Programs, Stored
from stolon.api.sources import ModelLike, open_source
from stolon.backends.arrays import copies
from stolon.backends.cpu.target import Target
from stolon.backends.gpu.target import Placement
from stolon.cache import Cache
from stolon.core.guards import Facts
from stolon.program.program import CPU
from stolon.runtime.executable import Executable
from stolon.runtime.resources import Resources, Shared
from stolon.runtime.variants import Variants
from stolon.runtime.workspaces import PooledWorkspaces


def load_for(model: ModelLike, targets: list[Target], threads: int, without: tuple[str, ...] = ()) -> Model:
    """`stolon.load`, with the choice of instruction sets and of rewrites to leave out."""
    programs, shared = open_programs(model, targets, without), Shared(device(), threads)
    return link_model(programs, programs.name, shared, fallback=True, on_close=shared.close)


def open_programs(
    model: ModelLike, targets: list[Target], without: tuple[str, ...] = (), placement: Placement | None = None
) -> Programs:
    source = open_source(model)
    programs = Programs(source, Cache(), targets, without, placement)
    weakref.finalize(programs, source.close)
    return programs


def link_model(
    programs: Programs, name: str, shared: Shared, fallback: bool, on_close: Callable[[], object]
) -> Model:
    variants, resources = link_variants(programs, name, shared, fallback)
    return Model(variants.latest.program.signature, variants, resources, on_close)


def link_variants(
    programs: Programs, name: str, shared: Shared, fallback: bool = True, supplied: Collection[int] = ()
) -> tuple[Variants, Resources]:
    first = next(programs.candidates({}, ()))
    devices = {name: device(name) for name in (CPU, *dict(programs.placement.gpus))}
    resources, signature = (
        Resources(name, shared, PooledWorkspaces(shared.pool), supplied, devices),
        first.program.signature,
    )
    linker = _Linker(resources, FallbackPolicy(fallback))
    variants = Variants(
        partial(linker.specialise, programs),
        linker.link(programs, first),
        fixed_types=not any(port.containers for port in signature.inputs),
        check_shapes=partial(check_fed_shapes, signature),
    )
    return variants, resources


class _Linker:
    """Makes a model's stored programs ready to run. They share its resources and its bodies."""

    def __init__(self, resources: Resources, policy: FallbackPolicy) -> None:
        self._resources, self._policy = resources, policy
        self._bodies: weakref.WeakValueDictionary[str, Variants] = weakref.WeakValueDictionary()

    def specialise(
        self, programs: Programs, facts: Facts, overridden: tuple[str, ...]
    ) -> Iterator[Executable]:
        return map(partial(self.link, programs), programs.candidates(facts, overridden))

    def link(self, programs: Programs, stored: Stored) -> Executable:
        program, shared = stored.program, self._resources.shared
        self._policy.review(program.fallback_ops)
        bodies = {
            name: self._bodies.setdefault(
                name, Variants(partial(self.specialise, programs.of_body(name, program)))
            )
            for name in program.bodies
        }
        executable = _kind(shared)(program, stored.entry.places, self._resources, bodies)
        weakref.finalize(executable, stored.entry.close)
        if not shared.owns_memory and not shared.limit:
            weights, owner = binding.distinct_weights([executable]), f"the weights of {self._resources.name}"
            binding.use_copies(
                [executable], copies(shared.host, shared.pool, [*weights.values()], owner, persistent=True)
            )
        return executable


def _kind(shared: Shared) -> type[Executable]:
    if shared.limit is None:
        return Executable
    from stolon.runtime.limited import LimitedExecutable  # and with it all of fitting

    return LimitedExecutable
