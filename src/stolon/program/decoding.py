"""How a language model's program differs from that of its file."""

from typing import NamedTuple


class Decoding(NamedTuple):
    logits: str  # the output of which only the last row is computed
    # The caches that grow in place, as positions of an input and an output. With None, all that can.
    in_place: tuple[tuple[int, int], ...] | None
