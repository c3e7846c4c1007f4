"""A stage's part of a language model's key-value caches."""

import numpy as np

from stolon.core.dtypes import I64, Array
from stolon.distributed.transport.arrivals import Admit
from stolon.memory.pool import Block, Pool, paged
from stolon.program.decoding import HELD


class StagePages:
    """The owner knows pages by numbers, from 1, and lists with each pass those that it still holds.

    So a pass that is skipped leaves nothing to catch up on.
    """

    def __init__(self, pool: Pool, page_bytes: int, claim: Admit | None) -> None:
        self._pool, self._page_bytes, self._claim = pool, page_bytes, claim
        self._pages: dict[int, tuple[Block, object]] = {}

    def resolved(self, feeds: dict[str, Array]) -> dict[str, Array]:
        """With addresses in the table of pages."""
        for number in self._pages.keys() - feeds[HELD.name].tolist():
            del self._pages[number]
        table = np.array([[*map(self._address, row)] for row in feeds["pages"].tolist()], I64)
        table = table.reshape(feeds["pages"].shape)  # which may have no rows
        return feeds | {"pages": table, HELD.name: np.empty(0, I64)}  # each new shape would cost a plan

    def _address(self, number: int) -> int:
        if not (number and self._page_bytes):
            return 0
        if number not in self._pages:
            claim = self._claim and self._claim(paged(self._page_bytes))
            self._pages[number] = self._pool.allocate(self._page_bytes, "a key-value cache"), claim
        return self._pages[number][0].address
