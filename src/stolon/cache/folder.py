"""The cache's folder: which files in it are ours, and whether they can be believed."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Literal

from stolon.system.file_access import others_can_write

Kind = Literal["entry", "pack", "digest", "partial", "lock"]


class DamagedError(Exception):
    """A file of the cache is not what was written."""


class Folder:
    """A flat folder of files named `<stem>.stolon-<kind>`. Any other file in it is the user's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._warned = False

    def file(self, stem: str, kind: Kind) -> Path:
        return self.path / f"{stem}.stolon-{kind}"

    def files(self, kind: Kind, prefix: str = "") -> list[Path]:
        """The files of one kind, by name. A folder that is absent or not trusted has none."""
        try:
            names = os.listdir(self.path) if self._trusted() else []  # noqa: PTH208 - a Path per file is slow
        except OSError:
            return []
        suffix = f".stolon-{kind}"
        ours = sorted(name for name in names if name.startswith(prefix) and name.endswith(suffix))
        return [self.path / name for name in ours]

    def entries(self, family: str) -> list[Path]:
        """Oldest first."""
        return self.files("entry", prefix=f"{family}-")

    def stored_bytes(self) -> int:
        total = 0
        for path in self.files("entry") + self.files("pack"):
            with suppress(OSError):  # Another process may have removed it since the listing.
                total += path.stat().st_size
        return total

    def create(self) -> None:
        """Get ready to write, or raise `OSError`."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._trusted():
            raise PermissionError(f"other users can write to {self.path}")

    def _trusted(self) -> bool:
        trusted = not (self.path.is_dir() and others_can_write(self.path))
        if not trusted and not self._warned:
            self._warned = True
            warnings.warn(
                f"Stolon is going on without its cache: {self.path} holds machine code, and other users "
                "can write to it. Make it yours alone (`chown` and `chmod go-w`), or set STOLON_CACHE_DIR.",
                RuntimeWarning,
                stacklevel=2,
            )
        return trusted
