"""The compile cache on disk. `docs/cache.md` describes its files and what it guarantees."""

from stolon.cache.entry import Entry
from stolon.cache.store import Cache

__all__ = ["Cache", "Entry"]
