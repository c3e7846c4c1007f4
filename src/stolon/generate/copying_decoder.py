"""The decoder of a model that has no paged form. Each pass serves one request, and gives it a new cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from stolon.api.model import Model
from stolon.core.dtypes import F32, Array
from stolon.core.errors import InputError, ModelError
from stolon.generate.decoder import Decoder, Extension, Footprint, KeyValueCache
from stolon.generate.ports import DecoderPorts
from stolon.program.decoding import LOGITS

if TYPE_CHECKING:
    from stolon.runtime.offload.limit import Limit

# A prompt is always cut at the multiples of this. So the passes that lead to a cache depend only on its
# tokens, and a cache that ends at such a cut is the same to the bit whichever request made it.
CHUNK = 128


@dataclass(eq=False)
class CopiedCache(KeyValueCache):
    """Its fields are replaced, and never written, so requests may share them."""

    tokens: list[int]
    arrays: dict[str, Array]
    claim: object
    is_whole_chunks: bool = True

    def reusable(self, count: int) -> int:
        """It is never cut short, which a sliding window would forbid."""
        return count if self.is_whole_chunks and count == len(self.tokens) else 0

    def fork(self, count: int) -> "CopiedCache":
        return replace(self)

    def for_later(self) -> "CopiedCache | None":
        return replace(self) if self.is_whole_chunks else None


class CopyingDecoder(Decoder[CopiedCache]):
    is_batched = False

    def __init__(self, model: Model, limit: "Limit | None", ports: DecoderPorts, context_length: int) -> None:
        super().__init__(model, limit.budget if limit else None)
        self._limit, self._ports, self.vocabulary_size = limit, ports, ports.vocabulary_size
        self._takes_chunks = ports.takes_chunks and self._accepts(count=2, past=3)
        self.chunk = CHUNK if self._takes_chunks else context_length

    def new_cache(self) -> CopiedCache:
        arrays = {x.past.name: np.zeros(x.shape(0), x.past.dtype) for x in self._ports.cache}
        return CopiedCache([], arrays, self._claim(arrays))

    def forward(self, extensions: Sequence[Extension[CopiedCache]]) -> Sequence[Array]:
        ((cache, tokens, wants_logits),) = extensions
        results = self._model.run(self._ports.feeds(tokens, len(cache.tokens)) | cache.arrays)
        logits = results[LOGITS]
        if logits.shape[-1:] != (self.vocabulary_size,):
            raise ModelError(f"logits of shape {logits.shape} are not for {self.vocabulary_size} tokens")
        cache.arrays = {port.past.name: results[port.present] for port in self._ports.cache}
        cache.tokens, cache.claim = cache.tokens + tokens, self._claim(cache.arrays)
        cache.is_whole_chunks &= len(tokens) == self.chunk
        return [logits.reshape(-1, self.vocabulary_size)[-1].astype(F32)] * wants_logits

    def _accepts(self, count: int, past: int) -> bool:
        """Some masks fit only a whole prompt, or a single token."""
        try:
            self._model.summary({name: x.shape for name, x in self._stand_ins(count, past).items()})
        except InputError:
            return False
        return True

    def _footprint(self, width: int, length: int) -> Footprint:
        passes = [(width, length - width)] if self._takes_chunks else [(width, 0), (1, length - 1)]
        forward = max(self._least_room(self._stand_ins(*each)) for each in passes)
        return Footprint(self._ports.cache_bytes(length), forward)

    def _stand_ins(self, count: int, past: int) -> dict[str, Array]:
        zeros = {
            x.past.name: np.broadcast_to(np.zeros((), x.past.dtype), x.shape(past)) for x in self._ports.cache
        }
        return self._ports.feeds([0] * count, past) | zeros

    def _claim(self, arrays: dict[str, Array]) -> object:
        return self._limit and self._limit.keep(sum(x.nbytes for x in arrays.values()), "a key-value cache")
