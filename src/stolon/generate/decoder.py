"""A decoder's forward passes. Each serves one request, and takes its cache a few tokens further."""

import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from stolon.api.load import load
from stolon.api.model import Model
from stolon.core.dtypes import F32, Array
from stolon.core.errors import MemoryLimitError, ModelError
from stolon.core.guards import GuardFailed
from stolon.core.sizes import format_size
from stolon.generate.folder import ModelFolder
from stolon.generate.ports import LOGITS, DecoderPorts
from stolon.loading.linking import link, new_shared, programs_for
from stolon.program.decoding import Decoding
from stolon.runtime.executor.request import Request, never
from stolon.runtime.offload.budget import Use
from stolon.runtime.offload.limit import Limit

# A prompt is always cut at the multiples of this. So the passes that lead to a cache depend only on its
# tokens, and a cache that ends at such a cut is the same to the bit whichever request made it.
CHUNK = 128
GROWTH = 1.25  # a cache that grows in place and is full moves to one with this much room, in whole chunks


@dataclass(frozen=True, eq=False)
class KeyValueCache:
    """Only spare rows are ever written, so requests may share one that has none. A memory limit counts it."""

    length: int
    arrays: dict[str, Array]
    claim: object = None


class Footprint(NamedTuple):
    """The most bytes of a memory limit that a request takes."""

    cache: int = 0
    forward: int = 0  # beside that, while one of its passes runs


class Decoder:
    def __init__(self, folder: ModelFolder, options: Mapping[str, Any]) -> None:
        self.context_length = folder.context_length()
        self._model, self._limit, self._donations = _load(folder.model, **options)
        self._in_place = [self._model.inputs[past].name for past, _ in self._donations]
        try:
            self._ports = ports = DecoderPorts(self._model.inputs, self._model.outputs, folder)
        except BaseException:
            self.close()
            raise
        self.vocabulary_size = ports.vocabulary_size
        self.chunk = CHUNK if ports.takes_chunks else self.context_length
        self.capacity = self.room()  # for all requests together

    def forward(self, tokens: Sequence[int], cache: KeyValueCache | None) -> tuple[Array, KeyValueCache]:
        """The logits that follow `tokens`, and the cache with them in it."""
        ports = self._ports
        cache = cache or self._kept(0, {x.past.name: np.zeros(x.shape(0), x.past.dtype) for x in ports.cache})
        feeds, length = ports.feeds(tokens, cache.length) | cache.arrays, cache.length + len(tokens)
        results = self._run_in_place(feeds, length) if self._in_place else self._model.run(feeds)
        logits = results[LOGITS]
        if logits.shape[-1:] != (self.vocabulary_size,):
            raise ModelError(f"logits of shape {logits.shape} are not for {self.vocabulary_size} tokens")
        arrays = {port.past.name: results[port.present] for port in ports.cache}
        last = logits.reshape(-1, self.vocabulary_size)[-1].astype(F32)
        return last, self._kept(length, arrays)

    def shareable(self, cache: KeyValueCache) -> KeyValueCache:
        """With no spare rows."""
        used = {name: cache.arrays[name][:, :, : cache.length].copy() for name in self._in_place}
        return replace(cache, arrays=cache.arrays | used)

    def fit(self, prompt_length: int, least: int, most: int) -> tuple[int, Footprint]:
        """A number of new tokens, from `least` to `most`, for which the memory limit has room."""
        if not self._limit:
            return most, Footprint()
        footprint = functools.cache(lambda count: self._footprint(prompt_length, prompt_length + count))
        while (needed := sum(footprint(most))) > self.capacity:
            if (spare := self.capacity - sum(footprint(least))) < 0:
                limit = self._limit.budget.limit
                raise MemoryLimitError(
                    f"the memory limit of {format_size(limit)} is too small for a prompt of {prompt_length} "
                    f"tokens and {least} more. Ask for fewer, or set memory_limit to {limit - spare} or more",
                    limit - spare,
                )
            # Each try plans a pass, which is slow. The need is nearly linear, so the first mostly fits.
            most = least + (most - least) * spare // (needed - sum(footprint(least)))
        return most, footprint(most)

    def room(self) -> int:
        """What the caches leave of the memory limit. Without one, no request needs any."""
        return self._limit.budget.room(Use.KEPT) if self._limit else 0

    def close(self) -> None:
        self._model.close()

    def _run_in_place(self, feeds: dict[str, Array], length: int) -> dict[str, Array]:
        for name in self._in_place:
            batch, heads, room, size = feeds[name].shape
            if room < length:
                rows = math.ceil(length * GROWTH / CHUNK) * CHUNK
                full, feeds[name] = feeds[name], np.zeros((batch, heads, rows, size), feeds[name].dtype)
                feeds[name][:, :, :room] = full
        executor = self._model._open()
        inputs, _ = fed = executor.feeder.next_inputs(feeds)
        out = {present: inputs[past] for past, present in self._donations}
        return executor.run(fed, None, Request(out=out), None)

    def _footprint(self, prompt_length: int, length: int) -> Footprint:
        """Of a request that grows to `length` tokens. Its widest pass is taken to meet its longest cache."""
        width = min(prompt_length, self.chunk)
        passes = [(width, length - width)] if self._ports.takes_chunks else [(width, 0), (1, length - 1)]
        return Footprint(self._ports.cache_bytes(length), max(starmap(self._least_room, passes)))

    def _least_room(self, width: int, past: int) -> int:
        """Not from `summary`, which knows only shapes: a merged decoder's branch depends on a value."""
        from stolon.runtime.offload.planning.plans import planner_of  # which only a limit loads

        feeds, variants = self._ports.feeds([0] * width, past), self._model._variants()
        for port in self._ports.cache:
            feeds[port.past.name] = np.broadcast_to(np.zeros((), port.past.dtype), port.shape(past))
        inputs = [feeds[port.name] for port in self._model.inputs]
        executable, bindings = variants.choose_for(inputs, (), never)
        try:
            bindings = executable.revealed_by(inputs, bindings)
        except GuardFailed as failure:
            executable = variants.choose(bindings := failure.bindings, (), [executable])
        return planner_of(executable).least(bindings)

    def _kept(self, length: int, arrays: dict[str, Array]) -> KeyValueCache:
        claim = self._limit and self._limit.keep(sum(x.nbytes for x in arrays.values()), "a key-value cache")
        return KeyValueCache(length, arrays, claim)


def _load(model: str, **options: Any) -> tuple[Model, Limit | None, tuple[tuple[int, int], ...]]:
    """As `load`, but for the last position's logits. Also gives the caches that grow in place.

    Stages load as they are, and keep their own limits.
    """
    given = inspect.signature(load).bind(model, **options)
    given.apply_defaults()
    chosen = SimpleNamespace(**given.arguments)
    if chosen.stages != 1 or chosen.cluster is not None:
        return load(model, **options), None, ()
    shared = new_shared(chosen.device, chosen.threads, chosen.memory_limit, None)
    programs = programs_for(model, shared, chosen.placement, chosen.precision)
    programs.decoding = Decoding(LOGITS, () if shared.limit or programs.placement.gpus else None)
    executor = link(programs, programs.name, shared, chosen.fallback)
    donations = tuple((x.input, x.output) for x in executor.variants.latest.program.donations)
    programs.decoding = Decoding(LOGITS, donations)  # every later variant must take the same caches
    return Model(executor, on_close=shared.close), shared.limit, donations
