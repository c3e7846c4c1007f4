"""A queue of a GPU, with the pinned buffers through which the host's memory passes."""

from collections.abc import Callable, Iterator

import numpy as np

from stolon.backends.gpu.driver import Driver, GpuEvent
from stolon.core.dtypes import U8, Array
from stolon.core.memo import cached_property

STAGING_BYTES = 2 << 20

# Fills or empties a piece of staging memory, which is that many bytes into the whole.
Stage = Callable[[Array, int], object]


class CommandQueue:
    """There are two buffers, so that the host works on one while the device copies the other."""

    def __init__(self, driver: Driver, priority: int) -> None:
        self._driver, self.native = driver, driver.queue(priority)
        self._busy: list[GpuEvent | None] = [None, None]
        self._turn = 0

    def upload(self, destination: int, nbytes: int, fill: Stage) -> None:
        """The source is done with on return, while the copy may still be in the queue."""
        for start, piece in self._pieces(nbytes):
            fill(piece, start)
            self.native.upload(destination + start, piece)
            self._busy[self._turn] = self.native.mark()

    def download(self, source: int, nbytes: int, empty: Stage) -> None:
        arriving: list[tuple[GpuEvent, Array, int]] = []

        def receive() -> None:
            mark, piece, start = arriving.pop(0)
            mark.synchronize()
            empty(piece, start)

        for start, piece in self._pieces(nbytes):
            self.native.download(piece, source + start)
            arriving.append((self.native.mark(), piece, start))
            if len(arriving) > 1:
                receive()
        if arriving:
            receive()

    def upload_array(self, destination: int, source: Array) -> None:
        """The host's array is contiguous, here and in `download_array`."""
        raw = source.reshape(-1).view(U8)
        self.upload(destination, raw.nbytes, lambda piece, at: np.copyto(piece, raw[at:][: len(piece)]))

    def download_array(self, destination: Array, source: int) -> None:
        raw = destination.reshape(-1).view(U8)
        self.download(source, raw.nbytes, lambda piece, at: np.copyto(raw[at:][: len(piece)], piece))

    def finish(self) -> None:
        self.native.mark().synchronize()

    @cached_property
    def _staging(self) -> Array:
        return self._driver.pinned(2 * STAGING_BYTES).reshape(2, STAGING_BYTES)

    def _pieces(self, nbytes: int) -> Iterator[tuple[int, Array]]:
        for start in range(0, nbytes, STAGING_BYTES):
            self._turn = 1 - self._turn
            if mark := self._busy[self._turn]:
                mark.synchronize()
                self._busy[self._turn] = None
            yield start, self._staging[self._turn, : nbytes - start]
