"""Removing what is not needed. An entry is kept by its lock, and a pack by its lock or by an entry."""

import math
import os
import time
from collections import Counter
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from stolon.cache import digests, entry, locks
from stolon.cache.folder import Folder

MOST_VARIANTS = 128  # of one family. A run that needs a new one first looks at them all
_MEMO_LIFETIME_S = 30 * 24 * 3600


def changing(folder: Folder) -> AbstractContextManager[None]:
    """The lock for publishing and evicting, so that no pack gains an entry just as it is removed."""
    return locks.exclusively(folder, "folder")


def trim(folder: Folder, family: str, limit: int) -> None:
    """Remove litter, the family's surplus, and idle entries down to `limit`. The caller holds `changing`."""
    litter = _remove_litter(folder, memos_unused_since=time.time() - _MEMO_LIFETIME_S)
    surplus = sum(map(locks.remove_if_idle, folder.entries(family)[:-MOST_VARIANTS]))
    excess = folder.stored_bytes() - limit
    if excess > 0 or litter or surplus:  # The last two may have left packs that no entry needs.
        _evict(folder, excess)


def clear(folder: Folder) -> int:
    """Remove all that is idle, and return the bytes of entries and packs freed."""
    if not os.access(folder.path, os.W_OK):
        return 0
    with changing(folder):
        _remove_litter(folder, memos_unused_since=math.inf)
        return _evict(folder, math.inf)


def _remove_litter(folder: Folder, memos_unused_since: float) -> int:
    """Return the bytes freed. Partial files and locks are idle only if their process was killed."""
    freed = sum(map(locks.remove_if_idle, folder.files("partial") + folder.files("lock")))
    for memo in folder.files("digest"):
        with suppress(OSError):
            if memo.stat().st_mtime < memos_unused_since:
                memo.unlink()
    return freed


def _evict(folder: Folder, excess: float) -> int:
    """Remove the packs that no entry needs, and then entries until `excess` bytes are freed."""
    by_last_use = []
    for path in folder.files("entry"):
        with suppress(OSError):
            by_last_use.append((path.stat().st_mtime_ns, path, entry.packs_needed(path)))
    users = Counter(name for _, _, names in by_last_use for name in names)
    packs = {path.stem: path for path in folder.files("pack")}

    freed = sum(_remove_pack(folder, path) for name, path in packs.items() if not users[name])
    for _, path, names in sorted(by_last_use):
        if freed >= excess:
            break
        freed += locks.remove_if_idle(path)
        if not path.exists():
            users.subtract(names)
            freed += sum(
                _remove_pack(folder, packs[name]) for name in names & packs.keys() if not users[name]
            )
    return freed


def _remove_pack(folder: Folder, path: Path) -> int:
    try:
        memo = digests.memo_path(folder, path.stat())
    except OSError:
        return 0
    freed = locks.remove_if_idle(path)
    if freed:
        locks.remove(memo)
    return freed
