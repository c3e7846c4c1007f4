"""The caches of earlier requests, from which a prompt that starts alike goes on."""

from collections.abc import Iterable

from stolon.generate.decoder import KeyValueCache

MOST_PREFIXES = 4


class PrefixCache:
    def __init__(self) -> None:
        self._entries: list[KeyValueCache] = []  # oldest first

    def __len__(self) -> int:
        return len(self._entries)

    def fork_for(self, tokens: list[int], running: Iterable[KeyValueCache]) -> KeyValueCache | None:
        """With as many of the first `tokens` as any entry has, or any of the `running` caches."""
        counts = {x: x.reusable(_in_common(x.tokens, tokens)) for x in (*self._entries, *running)}
        best = max(counts, key=counts.__getitem__, default=None)
        return best.fork(counts[best]) if best and counts[best] else None

    def keep(self, cache: KeyValueCache) -> None:
        """In place of those that it extends, so that a chat has one entry however long it goes on."""
        if kept := cache.for_later():
            others = [x for x in self._entries if x.tokens != kept.tokens[: len(x.tokens)]]
            self._entries = [*others, kept][-MOST_PREFIXES:]

    def forget(self, cache: KeyValueCache | None) -> None:
        self._entries = [entry for entry in self._entries if entry is not cache]

    def drop_oldest(self) -> None:
        del self._entries[0]


def _in_common(a: list[int], b: list[int]) -> int:
    differing = (position for position, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
