"""The compile cache on disk. `docs/cache.md` describes its files and what it guarantees."""

from stolon.cache.entry import Entry
from stolon.cache.store import Cache, CacheInfo
from stolon.cache.writer import Writer

__all__ = ["Cache", "CacheInfo", "Entry", "Writer"]
