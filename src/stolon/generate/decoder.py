"""What the running batch asks of a decoder: forward passes, and how much of a memory limit those take."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, Self, TypeVar

from stolon.api.model import Model
from stolon.core.dtypes import Array
from stolon.core.errors import MemoryLimitError
from stolon.core.guards import GuardFailed
from stolon.core.sizes import format_size
from stolon.runtime.executor.request import never
from stolon.runtime.offload.budget import Budget, Use


class KeyValueCache(ABC):
    """One request's. A memory limit counts it for as long as it lives."""

    tokens: list[int]  # whose keys and values it has

    @abstractmethod
    def reusable(self, count: int) -> int:
        """From how many of its first `count` tokens another request can go on, and get the same bits."""

    @abstractmethod
    def fork(self, count: int) -> Self:
        """A cache for that request."""

    @abstractmethod
    def for_later(self) -> Self | None:
        """What is worth keeping for later requests."""


Cache = TypeVar("Cache", bound=KeyValueCache)


class Extension(NamedTuple, Generic[Cache]):
    """A request's part of a pass."""

    cache: Cache
    tokens: list[int]
    wants_logits: bool  # those that follow its last token


class Footprint(NamedTuple):
    """The most bytes of a memory limit that a request takes."""

    cache: int = 0
    forward: int = 0  # beside that, while one of its passes runs


class Decoder(ABC, Generic[Cache]):
    chunk: int  # the most tokens in a pass
    is_batched: bool  # whether a pass may serve several requests
    depth = 1  # how many passes can be under way at once
    vocabulary_size: int

    def __init__(self, model: Model, budget: Budget | None) -> None:
        self._model, self._budget = model, budget
        self.capacity = self.room()  # for all requests together

    @abstractmethod
    def new_cache(self) -> Cache: ...

    @abstractmethod
    def forward(self, extensions: Sequence[Extension[Cache]]) -> Sequence[Array]:
        """One pass, which gives the logits that are wanted. If it fails, no cache has gained a token."""

    def start(self, extensions: Sequence[Extension[Cache]]) -> Callable[[], Sequence[Array]]:
        """It never fails. The result finishes the pass, as `forward` would."""
        return functools.partial(self.forward, extensions)

    def growth(self, length: int, count: int) -> int:
        """The bytes that a cache takes before a pass that adds `count` tokens to its `length`."""
        return 0

    def fit(self, prompt_length: int, least: int, most: int) -> tuple[int, Footprint]:
        """A number of new tokens, from `least` to `most`, for which the memory limit has room."""
        if not self._budget:
            return most, Footprint()
        width = min(prompt_length, self.chunk)
        footprint = functools.cache(lambda count: self._footprint(width, prompt_length + count))
        while (needed := sum(footprint(most))) > self.capacity:
            if (spare := self.capacity - sum(footprint(least))) < 0:
                limit = self._budget.limit
                raise MemoryLimitError(
                    f"the memory limit of {format_size(limit)} is too small for a prompt of {prompt_length} "
                    f"tokens and {least} more. Ask for fewer, or set memory_limit to {limit - spare} or more",
                    limit - spare,
                )
            # Each try plans a pass, which is slow. The need is nearly linear, so the first mostly fits.
            most = least + (most - least) * spare // (needed - sum(footprint(least)))
        return most, footprint(most)

    def room(self) -> int:
        """What the caches leave of the memory limit. Without one, no footprint needs any."""
        return self._budget.room(Use.KEPT) if self._budget else 0

    def is_short_of(self, nbytes: int) -> bool:
        return self._budget is not None and self.room() < nbytes

    def close(self) -> None:
        self._model.close()

    @abstractmethod
    def _footprint(self, width: int, length: int) -> Footprint:
        """Of a request that grows to `length` tokens. Its widest pass is taken to meet its longest cache."""

    def _least_room(self, feeds: Mapping[str, Array]) -> int:
        """Not from `summary`, which knows only shapes: a merged decoder's branch depends on a value."""
        from stolon.runtime.offload.planning.plans import planner_of  # which only a limit loads

        inputs, variants = [feeds[port.name] for port in self._model.inputs], self._model._variants()
        executable, bindings = variants.choose_for(inputs, (), never)
        try:
            bindings = executable.revealed_by(inputs, bindings)
        except GuardFailed as failure:
            executable = variants.choose(bindings := failure.bindings, (), [executable])
        return planner_of(executable).least(bindings)
