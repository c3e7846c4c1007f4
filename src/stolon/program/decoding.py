"""What a language model's inputs and outputs are for, as told by their names, and how to compile it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stolon.core.dims import symbol
from stolon.core.dtypes import F32, I64
from stolon.core.ports import Port, Signature

LOGITS = "logits"
HELD = Port("held", I64, ("held",))  # for a decoder in stages, the numbers of all the pages that are in use
POSITION = symbol("position")  # of the token in a graph that takes just one, and so the length of its cache


class Unbatchable(Exception):
    """The model cannot run in batches with its cache in pages. Users get the reason in a warning."""


def need(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unbatchable(otherwise)


class Decoding(NamedTuple):
    """Only the last position's logits are computed."""

    context_length: int
    heads: int | None  # of keys. Exporters leave these two free, and the configuration has them
    head_size: int | None
    may_page: bool = False
    span: tuple[int, int] | None = None  # of the paged graph's steps, if this is one stage's program

    def cache_sizes(self, past: Port, ids: Port) -> tuple[int | None, ...]:
        """For a batch of one. Those that stay unknown are None, as that of the positions should."""
        batch = (ids.shape or (None,))[0]
        sizes = [
            size if isinstance(size, int) else 1 if axis == 0 or (size and size == batch) else None
            for axis, size in enumerate(past.shape or ())
        ]
        if len(sizes) == 4 and sizes[2] is None:  # the batch, the heads, the positions, and a head's size
            sizes[1], sizes[3] = sizes[1] or self.heads, sizes[3] or self.head_size
        elif past.shape and "heads" in str(past.shape[0]):  # "batch_size x num_heads", as BLOOM has it
            sizes[0] = self.heads
        return tuple(sizes)


def paired_caches(inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[Port, str | None]:
    """Each input that is part of the cache, with the name of the output that it takes in the next pass."""
    presents = {words_of(port.name): port.name for port in outputs if "present" in port.name.lower()}
    return {port: presents.get(words_of(port.name)) for port in inputs if "past" in port.name.lower()}


def words_of(name: str) -> tuple[str, ...]:
    """What 'past_key_values.0.key' and 'present.0.key' have in common."""
    return tuple(re.findall(r"[a-z]+|\d+", re.sub(r"(past|present)(_key_values)?", "", name.lower())))


def paged_signature(declared: Signature, vocabulary_size: int) -> Signature:
    """That of a decoder over pages. `wanted` lists the tokens whose logits it gives."""
    by_token = (Port(name, I64, ("tokens",)) for name in ("ids", "positions", "owners"))
    inputs = *by_token, Port("pages", I64, ("sequences", "pages")), Port("wanted", I64, ("wanted",))
    logits = Port(LOGITS, F32, ("wanted", vocabulary_size))
    return replace(declared, inputs=inputs, overridable=(), outputs=(logits,))
