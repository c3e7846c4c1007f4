"""The caches of earlier prompts, from which a prompt that extends one goes on."""

from stolon.generate.decoder import KeyValueCache

MOST_PREFIXES = 4


class PrefixCache:
    """Each is a whole cache as some pass left it. None is cut short, which a sliding window would forbid."""

    def __init__(self) -> None:
        self._entries: list[tuple[list[int], KeyValueCache]] = []  # oldest first

    def __len__(self) -> int:
        return len(self._entries)

    def longest_within(self, tokens: list[int]) -> KeyValueCache | None:
        found = (cache for prefix, cache in self._entries if prefix == tokens[: len(prefix)])
        return max(found, key=lambda cache: cache.length, default=None)

    def keep(self, tokens: list[int], cache: KeyValueCache) -> None:
        """In place of those that it extends, so that a chat has one entry however long it goes on."""
        others = [entry for entry in self._entries if entry[0] != tokens[: len(entry[0])]]
        self._entries = [*others, (tokens, cache)][-MOST_PREFIXES:]

    def drop_oldest(self) -> None:
        del self._entries[0]
