"""The cache as the rest of Stolon sees it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from stolon.cache import digests, entry, eviction, locks, packs
from stolon.cache.entry import Entry
from stolon.cache.folder import DamagedError, Folder
from stolon.cache.partial_file import Charge
from stolon.cache.writer import Writer
from stolon.system.files import expanded

DEFAULT_LIMIT = 16 << 30


@dataclass(frozen=True)
class CacheInfo:
    folder: Path
    entries: int
    bytes: int
    limit: int


class Cache:
    """Compiled models on disk, shared between processes.

    A key, in hex, names a family: the few variants of one compiled model. Weights that no disk
    can take stay in memory, and are given to `charge`.
    """

    def __init__(
        self, folder: Path | None = None, limit: int = DEFAULT_LIMIT, charge: Charge | None = None
    ) -> None:
        self.folder = (Path(folder) if folder else _default_folder()).absolute()
        self.limit, self._charge = limit, charge
        self._files = Folder(self.folder)
        self._mapped = packs.Mapped(self._files)

    def digest(self, file: FileIO) -> str:
        """The SHA-256 of any file, in hex. A file is read again only if it may have changed."""
        return digests.digest(self._files, file)

    def newest_first(self, family: str) -> Iterator[Entry]:
        """The family's sound entries, each opened when it is reached. Damaged ones are removed."""
        for path in reversed(self._files.entries(_checked(family))):
            try:
                found = entry.read(path, family, self._mapped.open)
            except DamagedError:
                locks.remove(path)
            except OSError:
                continue  # Evicted just now, or out of this process's reach: not a sign of damage.
            else:
                yield found

    def writer(self, family: str) -> AbstractContextManager[Writer]:
        return closing(Writer(self._files, self._mapped, _checked(family), self.limit, self._charge))

    def compiling(self, family: str, stop: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
        """A lock between processes and threads. Look at the entries again once it is held."""
        return locks.exclusively(self._files, _checked(family), stop)

    def info(self) -> CacheInfo:
        entries = len(self._files.files("entry"))
        return CacheInfo(self.folder, entries, self._files.stored_bytes(), self.limit)

    def clear(self) -> int:
        """Remove everything that is not in use, and return by how much `info().bytes` fell."""
        return eviction.clear(self._files)


def _default_folder() -> Path:
    if chosen := os.environ.get("STOLON_CACHE_DIR"):
        return expanded(chosen)
    import platformdirs

    try:
        return platformdirs.user_cache_path("stolon").expanduser()
    except RuntimeError:  # A container's user may have no home, which is as good as a read-only one.
        return Path(os.devnull)


def _checked(family: str) -> str:
    if not re.fullmatch("[0-9a-f]{1,128}", family):
        raise ValueError(f"a cache key is up to 128 lower-case hex digits, not {family!r}")
    return family
