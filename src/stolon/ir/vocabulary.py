"""Keys that a host primitive looks up."""

import reprlib
from collections.abc import Hashable
from dataclasses import dataclass

from stolon.core.memo import cached_property


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """It is indexed once, so that a run costs no more for a longer one."""

    keys: tuple[Hashable, ...]
    numbers: tuple[int, ...]  # for each key

    @cached_property
    def index(self) -> dict[Hashable, int]:
        return dict(zip(self.keys, self.numbers, strict=True))

    def __repr__(self) -> str:
        return reprlib.repr(self.keys)
