"""A Python function over `Value`s, compiled through the cache and ready to call."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

from stolon.backends import discovery
from stolon.backends.arrays import AnyArray, device_of, overlap
from stolon.backends.cpu.target import runnable_targets
from stolon.backends.gpu.device import GpuArray
from stolon.core.errors import InputError
from stolon.core.guards import Bindings
from stolon.core.ports import Metadata, Port, Signature
from stolon.frontend.tracing import Traceable
from stolon.ir.graph import Graph
from stolon.ir.printer import render
from stolon.loading.linking import cache_for, link
from stolon.loading.programs import CachedPrograms, Stored
from stolon.program import serialise
from stolon.runtime.executor.request import Request, Stop, never
from stolon.runtime.executor.resources import SharedResources
from stolon.system.interrupts import allowed, deferred


class CompiledFunction:
    """It runs on the device of `shared`, and its state and results lie there.

    So do the `resident` inputs in every call, which spares a memory limit the room for their copies.
    """

    def __init__(self, traceable: Traceable, shared: SharedResources, resident: Collection[str] = ()) -> None:
        self._traceable, self._shared = traceable, shared
        there = [i for i, x in enumerate(traceable.inputs) if x.name in (*resident, *traceable.donated)]
        programs = _TracedPrograms(traceable, shared)
        self.variants = link(programs, traceable.name, shared, resident=there).variants

    @deferred()
    def __call__(self, *arrays: AnyArray, memory: Mapping[str, AnyArray] = {}) -> list[AnyArray]:
        """It changes all of the state or none of it.

        A state that may grow is the start of a larger array, which `memory` gives under its name.
        """
        return self.bind(*arrays, memory=memory)()

    def bind(self, *arrays: AnyArray, memory: Mapping[str, AnyArray] = {}) -> Callable[[], list[AnyArray]]:
        """Checks the arrays once, for many calls. Whoever makes those must hold off Ctrl-C."""
        traceable, device = self._traceable, self._shared.device
        given = {port.name: array for port, array in zip(traceable.inputs, arrays, strict=True)}
        for port, array in zip(traceable.inputs, arrays, strict=True):
            if array.dtype != port.dtype or not (isinstance(array, GpuArray) or array.flags.c_contiguous):
                raise InputError(f"input {port.name!r} of {traceable.name} must be a dense {port}")
        extents = given | dict(memory)
        for name in traceable.donated:
            state = extents[name]
            if device_of(state) is not device or not (isinstance(state, GpuArray) or state.flags.carray):
                raise InputError(f"the state {name!r} must be dense and writable, and lie on {device}")
            if not _starts_with(state, given[name]):
                raise InputError(f"the state {name!r} must be the start of the memory that is given for it")
            if any(overlap(state, extents[other]) for other in extents if other != name):
                raise InputError(f"the state {name!r} overlaps another input")
        out = dict(enumerate(extents[name] for name in traceable.donated))
        request = Request(out=out, on_device=device is not self._shared.host)
        return partial(self.variants.run, arrays, (), request)


def _starts_with(whole: AnyArray, part: AnyArray) -> bool:
    if device_of(whole) is not device_of(part) or whole.dtype != part.dtype or whole.size < part.size:
        return False
    start, other = (x.address if isinstance(x, GpuArray) else x.ctypes.data for x in (whole, part))
    return bool(start == other or not part.size)


class _TracedPrograms(CachedPrograms):
    """Each variant is traced, and stored under its own graph. So no edit to a function meets stale code."""

    def __init__(self, traceable: Traceable, shared: SharedResources) -> None:
        placement = discovery.placed(shared.device, None, "exact")
        super().__init__(cache_for(shared), runnable_targets(), placement)
        self._traceable = traceable

    def candidates(
        self, bindings: Bindings, overridden: tuple[str, ...], stop: Stop = never
    ) -> Iterator[Stored]:
        graph = self._traceable.trace(bindings)
        identity = render(graph, exact=True), graph.guards, graph.donations, self._traceable.inputs
        families = [self._key(target, identity) for target in self._targets]

        def cached() -> Stored | None:
            entries = (entry for family in families for entry in self._cache.newest_first(family))
            return next((Stored(serialise.loads(entry.payload), entry) for entry in entries), None)

        if (stored := cached()) is None:
            with self._cache.compiling(families[0], stop):
                stored = cached() or self._compile(graph, families[0])  # another process may have been first
        yield stored

    def _compile(self, graph: Graph, family: str) -> Stored:
        from stolon.compiler import compile_graph  # and with it the code generator

        outputs = tuple(Port(f"result {i}", x.dtype, None) for i, x in enumerate(graph.outputs or ()))
        metadata = Metadata("stolon", "", 0, "", self._traceable.name, "", {})
        signature = Signature(tuple(self._traceable.inputs), (), outputs, metadata)
        with self._cache.writer(family) as writer:
            keep = deferred()(writer.add)
            with allowed():
                program = compile_graph(
                    graph, signature, self._targets[0], self.placement, keep, lambda *_: None
                )
            return Stored(program, writer.commit(serialise.dumps(program)), is_new=True)
