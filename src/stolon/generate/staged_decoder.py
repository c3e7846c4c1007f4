"""A paged decoder in stages. Each stage keeps its layers' part of every page, and has a pass of its own."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from stolon.api.model import Model
from stolon.core.dtypes import I64, Array
from stolon.core.errors import WorkerError
from stolon.generate.decoder import Decoder, Extension, Footprint
from stolon.generate.page_stores import Page
from stolon.generate.paged_decoder import CHUNK, PagedCache, feeds_of, page_count, stand_ins
from stolon.ir.cache_layer import PAGE_LENGTH
from stolon.memory.pool import paged
from stolon.program.decoding import HELD, LOGITS
from stolon.runtime.offload.budget import Budget

if TYPE_CHECKING:
    from stolon.distributed.executor import StagedExecutor


@dataclass(eq=False, kw_only=True)
class StagedCache(PagedCache):
    current_epoch: Callable[[], int]
    epoch: int = -1  # in which its pages were written. A worker that is lost ends it, and takes them along

    def reusable(self, count: int) -> int:
        """Only full pages, which need no copy in the workers."""
        if count < PAGE_LENGTH or self.epoch != self.current_epoch():
            return 0
        return count - count % PAGE_LENGTH


class StagedDecoder(Decoder[StagedCache]):
    """Its budget stands for those of all the workers: it counts the largest part of a page, and of a pass."""

    chunk, is_batched = CHUNK, True

    def __init__(self, executor: "StagedExecutor", memory_limit: int | None) -> None:
        super().__init__(Model(executor), Budget(memory_limit) if memory_limit else None)
        self._executor, self.depth = executor, len(executor.split.stages)
        self._page_bytes = paged(max(stage.page_bytes for stage in executor.split.stages))
        self._numbers, self._held = itertools.count(1), weakref.WeakValueDictionary[int, Page]()
        self._last_held: set[int] = set()  # as the workers know them
        self.vocabulary_size = int((executor.signature.outputs[0].shape or ())[-1] or 0)

    def new_cache(self) -> StagedCache:
        return StagedCache(self._new_page, current_epoch=self._executor.epoch)

    def forward(self, extensions: Sequence[Extension[StagedCache]]) -> Sequence[Array]:
        return self._send(extensions)()

    def start(self, extensions: Sequence[Extension[StagedCache]]) -> Callable[[], Sequence[Array]]:
        try:
            return self._send(extensions)
        except Exception:
            return partial(self.forward, extensions)  # which raises it when it is due

    def growth(self, length: int, count: int) -> int:
        return (page_count(length + count) - page_count(length)) * self._page_bytes

    def _send(self, extensions: Sequence[Extension[StagedCache]]) -> Callable[[], Sequence[Array]]:
        epoch = self._executor.epoch()
        for cache, tokens, _ in extensions:
            if cache.tokens and cache.epoch != epoch:
                raise WorkerError("a stage's worker was lost, and with it this request's key-value cache")
            cache.epoch = epoch
            cache.make_room(len(tokens))
        numbers = [*self._held]
        held = {HELD.name: np.array(numbers, I64)}
        if self._budget and not self._last_held.issubset(numbers):
            # A worker admits a pass's tensors before it sees which pages are free, so an empty pass leads.
            self._executor.start({name: x[:0] for name, x in stand_ins(0, 0).items()} | held, epoch)
        self._last_held, results = set(numbers), self._executor.start(feeds_of(extensions) | held, epoch)

        def finish() -> Sequence[Array]:
            logits = results()[LOGITS]
            for cache, tokens, _ in extensions:
                cache.tokens += tokens
            return list(logits)

        return finish

    def _footprint(self, width: int, length: int) -> Footprint:
        shapes = {name: array.shape for name, array in stand_ins(width, length).items()}
        summary = self._model.summary(shapes | {HELD.name: (self.capacity // self._page_bytes,)})
        return Footprint(self.growth(0, length), summary.min_memory_bytes)

    def _new_page(self) -> Page:
        page = Page(next(self._numbers), self._budget and self._budget.keep(self._page_bytes))
        self._held[page.place] = page
        return page
