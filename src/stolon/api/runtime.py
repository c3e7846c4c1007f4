"""Several models in one process."""

import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Self

from stolon.api.model import Model
from stolon.backends import discovery
from stolon.core.errors import InputError, StolonError
from stolon.loading.fallbacks import FallbackPolicy
from stolon.loading.linking import link, new_shared, programs_for
from stolon.loading.programs import Programs
from stolon.loading.sources import ModelLike
from stolon.memory.pool import MemoryStats
from stolon.memory.regions import Allocator
from stolon.runtime.executor.request import never
from stolon.system import forks
from stolon.system.interrupts import allowed, deferred
from stolon.system.waits import holding


class Runtime:
    """Models by name, which share one pool of threads, one of memory, and any limit on that.

    With an `allocator`, their weights, workspaces and queue slots are all in its memory.
    """

    def __init__(
        self,
        *,
        device: discovery.DeviceLike = "cpu",
        threads: int | None = None,
        memory_limit: int | str | None = None,
        allocator: Allocator | None = None,
    ) -> None:
        self._shared = new_shared(device, threads, memory_limit, allocator)
        self._models: dict[str, tuple[Model, Programs]] = {}
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._loading = threading.Lock()

    def load(
        self,
        model: ModelLike,
        *,
        name: str | None = None,
        precision: str = "exact",
        fallback: bool = True,
        placement: Mapping[str, discovery.DeviceLike] | None = None,
        stages: int = 1,
        cluster: str | None = None,
    ) -> Model:
        """`name` defaults to the file's. Loading the same model under it again returns the first."""
        if stages != 1 or cluster is not None:
            raise InputError("a runtime's models share one process; load one in stages with stolon.load")
        programs = programs_for(model, self._shared, placement, precision)
        name = programs.name if name is None else name
        with forks.excluded(), holding(self._loading, never):
            models = self._models
            if self._shared.closed:
                raise StolonError("the runtime is closed")
            if name not in models:
                forget = partial(models.pop, name, None)
                with allowed():
                    linked = Model(link(programs, name, self._shared, fallback), on_close=forget)
                models[name] = linked, programs
            elif not models[name][1].has_the_model_of(programs):
                raise InputError(f"another model is loaded as {name!r}; unload it, or choose another name")
            elif not fallback:
                FallbackPolicy(allowed=False).review(models[name][0]._variants().latest.program.fallback_ops)
            return models[name][0]

    def unload(self, name: str) -> None:
        self[name].close()

    def __getitem__(self, name: str) -> Model:
        if (found := self._models.get(name)) is None:
            raise _UnknownName(f"no model is loaded as {name!r}; the names are {list(self) or 'none'}")
        return found[0]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._models))

    def memory_stats(self) -> MemoryStats:
        """Of its pool on its own device."""
        return self._shared.pool_on(self._shared.device).stats()

    def close(self) -> None:
        """Closes every model. Memory that runs or tensors still use goes back when they are done."""
        with deferred(), holding(self._loading, never):
            for model, _ in list(self._models.values()):
                model.close()
            self._shared.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _UnknownName(InputError, KeyError):
    __str__ = InputError.__str__
