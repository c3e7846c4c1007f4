"""The usual decoder. One pass takes any tokens of any requests, and each cache grows by a page at a time.

A token's results are the same to the bit whatever else is in its pass, and wherever its prompt was cut.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np

from stolon.api.model import Model
from stolon.core.dtypes import I64, Array
from stolon.generate.decoder import Decoder, Extension, Footprint, KeyValueCache
from stolon.generate.page_stores import GpuPages, HostPages, Page
from stolon.ir.cache_layer import PAGE_LENGTH
from stolon.memory.pool import paged
from stolon.program.decoding import LOGITS
from stolon.runtime.executor.resources import SharedResources

CHUNK = 256
TABLE_STEP = 4  # the table of pages widens by this many, since each new shape costs a plan


@dataclass(eq=False)
class PagedCache(KeyValueCache):
    """Positions are written only once, so requests share the full pages that they have in common."""

    new_page: Callable[..., Page]
    tokens: list[int] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)

    def reusable(self, count: int) -> int:
        return count

    def fork(self, count: int) -> Self:
        full, rest = divmod(count, PAGE_LENGTH)
        copies = [self.new_page(copy_of=self.pages[full])] if rest else []
        return replace(self, tokens=self.tokens[:count], pages=self.pages[:full] + copies)

    def for_later(self) -> Self:
        return self

    def make_room(self, count: int) -> None:
        while len(self.pages) < page_count(len(self.tokens) + count):
            self.pages.append(self.new_page())


class PagedDecoder(Decoder[PagedCache]):
    chunk, is_batched = CHUNK, True

    def __init__(self, model: Model, shared: SharedResources, page_bytes: int) -> None:
        super().__init__(model, shared.limit.budget if shared.limit else None)
        self._store = (HostPages if shared.device is shared.host else GpuPages)(shared, page_bytes)
        self._page_bytes = page_bytes
        self.vocabulary_size = int((model.outputs[0].shape or ())[-1] or 0)

    def new_cache(self) -> PagedCache:
        return PagedCache(self._store.new)

    def forward(self, extensions: Sequence[Extension[PagedCache]]) -> Sequence[Array]:
        for cache, tokens, _ in extensions:
            cache.make_room(len(tokens))
        feeds = feeds_of(extensions)
        logits = self._model.run(feeds | {"pages": self._store.feed(feeds["pages"])})[LOGITS]
        for cache, tokens, _ in extensions:
            cache.tokens += tokens
        return list(logits)

    def growth(self, length: int, count: int) -> int:
        return (page_count(length + count) - page_count(length)) * paged(self._page_bytes)

    def _footprint(self, width: int, length: int) -> Footprint:
        return Footprint(self.growth(0, length), self._least_room(stand_ins(width, length)))


def feeds_of(extensions: Sequence[Extension[Any]]) -> dict[str, Array]:
    table = _empty_table(len(extensions), max(len(x.cache.pages) for x in extensions))
    for row, (cache, _, _) in zip(table, extensions, strict=True):
        row[: len(cache.pages)] = [page.place for page in cache.pages]
    ends = accumulate(len(x.tokens) for x in extensions)
    lists = {
        "ids": [token for x in extensions for token in x.tokens],
        "positions": [len(x.cache.tokens) + i for x in extensions for i in range(len(x.tokens))],
        "owners": [owner for owner, x in enumerate(extensions) for _ in x.tokens],
        "wanted": [end - 1 for end, x in zip(ends, extensions, strict=True) if x.wants_logits],
    }
    return {name: np.array(numbers, I64) for name, numbers in lists.items()} | {"pages": table}


def stand_ins(width: int, length: int) -> dict[str, Array]:
    """Feeds with the shapes of a pass of `width` tokens of one request, whose cache has grown to `length`."""
    feeds = dict.fromkeys(("ids", "positions", "owners"), np.zeros(width, I64))
    return feeds | {"pages": _empty_table(1, page_count(length)), "wanted": np.zeros(1, I64)}


def page_count(length: int) -> int:
    return -(-length // PAGE_LENGTH)


def _empty_table(sequences: int, pages: int) -> Array:
    return np.zeros((sequences, pages + -pages % TABLE_STEP), I64)
