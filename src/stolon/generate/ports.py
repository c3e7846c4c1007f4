"""How a decoder is fed as it was exported, or why it cannot be."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stolon.core.dtypes import Array
from stolon.core.errors import ModelError
from stolon.core.ports import Port
from stolon.generate.folder import ENCODER_DECODER, ModelFolder
from stolon.program.decoding import LOGITS, paired_caches, words_of

# The inputs beside the cache, from the new tokens and the number of those before them.
_FEEDS: dict[str, Callable[[Sequence[int], int], Any]] = {
    "input_ids": lambda tokens, past: [tokens],
    "attention_mask": lambda tokens, past: np.ones((1, past + len(tokens))),
    "position_ids": lambda tokens, past: np.arange(past, past + len(tokens))[None],
    "cache_position": lambda tokens, past: np.arange(past, past + len(tokens)),
    "use_cache_branch": lambda tokens, past: [past > 0],
    "num_logits_to_keep": lambda tokens, past: 1,
}


class CachePort(NamedTuple):
    """An input that takes what an output gave in the pass before."""

    past: Port
    present: str
    sizes: tuple[int | None, ...]  # None for the axis that grows

    def shape(self, length: int) -> tuple[int, ...]:
        return tuple(length if size is None else size for size in self.sizes)


class DecoderPorts:
    def __init__(self, inputs: Sequence[Port], outputs: Sequence[Port], folder: ModelFolder) -> None:
        given, results = {port.name: port for port in inputs}, {port.name: port for port in outputs}
        if any("encoder" in name for name in given):
            raise ModelError(f"{folder.model} {ENCODER_DECODER}")
        for kind, name, ports in (("input", "input_ids", given), ("output", LOGITS, results)):
            if name not in ports:
                raise ModelError(f"{folder.model} has no {kind} {name!r}, but only {_listed(list(ports))}")
        length = (*((ids := given["input_ids"]).shape or ()), None, None)[1]
        if isinstance(length, int):
            raise ModelError(f"{folder.model} fixes the length of input_ids at {length}; export it as free")
        self._plain = [port for port in inputs if port.name in _FEEDS]
        pasts = paired_caches(inputs, outputs)
        if unknown := [port.name for port in inputs if port not in self._plain and port not in pasts]:
            raise ModelError(
                f"{folder.model} takes {_listed(unknown)}, which cannot be fed. A decoder may take "
                f"{', '.join(_FEEDS)}, and a cache with names such as 'past_key_values.0.key'"
            )
        if not pasts:
            raise ModelError(
                f"{folder.model} has no inputs for a key-value cache, such as 'past_key_values.0.key'. "
                "Export it with them, as Optimum's task text-generation-with-past does"
            )
        if unpaired := [port.name for port, present in pasts.items() if not present]:
            raise ModelError(f"{folder.model} has no 'present' output to go with {_listed(unpaired)}")
        self.cache = [CachePort(x, name, _sizes(x, ids, folder)) for x, name in pasts.items() if name]
        # The branch that reads a cache was traced on one token, and may lack the causal mask.
        self.takes_chunks = "use_cache_branch" not in given
        declared = (results[LOGITS].shape or (None,))[-1]
        if not (size := declared if isinstance(declared, int) else folder.size("vocab_size")):
            raise ModelError(f"{folder.model} leaves the size of its logits free, and no vocab_size is given")
        self.vocabulary_size = size

    def feeds(self, tokens: Sequence[int], past: int) -> dict[str, Array]:
        """All but the cache."""
        feeds = {x: np.asarray(_FEEDS[x.name](tokens, past), x.dtype) for x in self._plain}
        return {x.name: feed.reshape(()) if x.shape == () else feed for x, feed in feeds.items()}

    def cache_bytes(self, length: int) -> int:
        return sum(math.prod(port.shape(length)) * port.past.dtype.itemsize for port in self.cache)


def _sizes(port: Port, ids: Port, folder: ModelFolder) -> tuple[int | None, ...]:
    sizes = folder.decoding().cache_sizes(port, ids)
    if sizes.count(None) != 1:
        raise ModelError(
            f"cannot tell which axis of {port.name!r}, a {port}, holds the positions: "
            "one must be free, and the model or config.json must give the others"
        )
    layer = next((int(word) for word in words_of(port.name) if word.isdigit()), -1)
    return tuple(folder.windows().get(layer) if size is None else size for size in sizes)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
