"""Turns a reply's tokens into text as they come."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from operator import eq

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what a tokenizer decodes a part of a character to
LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class TextStream:
    """It holds back half a character, and whatever may turn out to begin a stop string.

    Tokens are decoded after those of the piece before, since a tokenizer may drop a text's first space.
    """

    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decode, self._stops = decode, stops
        tails = (prompt[-count:] for count in range(1, LONGEST_CHARACTER + 1))
        self._before = list(next((x for x in tails if not decode(x).startswith(INCOMPLETE)), ()))
        self._pending: list[int] = []
        self._held = ""
        self.has_stopped = False

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        """The text that is now certain. A stop string and all after it are left out."""
        self._pending += tokens
        known, whole = self._decode(self._before), self._decode(self._before + self._pending)
        new = whole[sum(takewhile(bool, map(eq, known, whole))) :]  # what follows their common start
        text = self._held + (new if is_last else new.rstrip(INCOMPLETE))
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(starts)]
        if is_last:
            return text
        if not new or new.endswith(INCOMPLETE):
            return ""
        self._before, self._pending = self._pending, []
        certain = next((i for i in range(len(text)) if self._may_begin_a_stop(text[i:])), len(text))
        self._held = text[certain:]
        return text[:certain]

    def _may_begin_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
