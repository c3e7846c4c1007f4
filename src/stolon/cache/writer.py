"""Storing one entry: weights as they come, then the payload."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from io import FileIO

import numpy as np

from stolon.cache import digests, entry, eviction, locks, packs
from stolon.cache.entry import Entry, PackRange
from stolon.cache.folder import DamagedError, Folder
from stolon.cache.partial_file import Charge, PartialFile
from stolon.core.errors import StolonError
from stolon.core.memo import cached_property
from stolon.storage import pieces
from stolon.storage.scratch import owner_of
from stolon.system.file_access import close_locked
from stolon.system.file_io import touch

_CHUNK_BYTES = 16 << 20
# Unrelated models share small constants. Borrowing one would keep the other model's whole pack alive.
_SMALLEST_BORROWED_BYTES = 4096
_NEW_PACK = ""  # Stands for this writer's own pack, which has no name until it is complete.


class Writer:
    """Stores one entry. Without `commit`, it leaves nothing behind."""

    def __init__(
        self, folder: Folder, mapped: packs.Mapped, family: str, limit: int, charge: Charge | None
    ) -> None:
        self._folder = folder
        self._mapped = mapped
        self._family = family
        self._limit = limit
        self._charge = charge
        self._spans: list[PackRange] = []
        self._open_packs: dict[str, FileIO] = {}
        self._resources = ExitStack()
        self._closed = False

    def add(self, array: np.ndarray) -> int:
        """Store an array's bytes in C order, unless already stored, and return its index in `places`."""
        with self._writing():
            if array.nbytes <= _CHUNK_BYTES or owner_of(array) is not None:
                array = pieces.contiguous(array)  # Copy it once, not once to hash and once to write.
            sha256 = hashlib.sha256()
            for chunk in _chunks(array):
                sha256.update(chunk)
            digest = sha256.hexdigest()
            if (span := self._borrow(digest, array.nbytes)) is None:
                span = PackRange(_NEW_PACK, self._builder.add(digest, _chunks(array)), array.nbytes)
            self._spans.append(span)
        return len(self._spans) - 1

    def commit(self, payload: bytes) -> Entry:
        """Publish the entry and return it, in use. Where the cache is read-only, only this process has it."""
        with self._writing():
            new_pack = None
            if any(span.pack == _NEW_PACK for span in self._spans):
                new_pack = self._builder.finish()
                self._open_packs[new_pack] = self._builder.partial.file
                self._spans = [span._replace(pack=span.pack or new_pack) for span in self._spans]
            mapped = {name: self._mapped.of_file(name, file) for name, file in self._open_packs.items()}
            if new_pack and mapped[new_pack].claim is None:  # or an equal pack is in use already
                mapped[new_pack].claim = self._builder.partial.claim
            places = [packs.Place(mapped[pack], offset, size) for pack, offset, size in self._spans]
            locked = self._publish(payload, new_pack)
        self.close()
        return Entry(payload, places, locked)

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def _borrow(self, digest: str, size: int) -> PackRange | None:
        """Find a tensor in a pack of the cache, and keep that pack from eviction."""
        if size < _SMALLEST_BORROWED_BYTES or digest not in self._stored:
            return None
        name, offset = self._stored[digest]
        if name not in self._open_packs:
            with suppress(OSError, DamagedError):
                self._open_packs[name] = packs.open_pack(self._folder, name)
                self._resources.callback(close_locked, self._open_packs[name])
        return PackRange(name, offset, size) if name in self._open_packs else None

    def _publish(self, payload: bytes, new_pack: str | None) -> FileIO | None:
        """Make the entry visible, where the folder allows it, and return its locked file."""
        partial = self._new_file()
        if not partial.publishable or (new_pack and not self._builder.partial.publishable):
            return None
        partial.write(entry.encode(self._family, self._spans, payload))
        touch(partial.file.fileno())
        with eviction.changing(self._folder), ExitStack() as on_failure:
            if new_pack:
                pack_path = self._folder.file(new_pack, "pack")
                if not pack_path.exists():
                    on_failure.callback(locks.remove, pack_path)
                self._builder.partial.publish(pack_path)
            path = self._folder.file(f"{self._family}-{time.time_ns():016x}", "entry")
            partial.publish(path)
            on_failure.pop_all()
            if new_pack:
                digests.vouch_for(self._folder, pack_path, new_pack)
            eviction.trim(self._folder, self._family, self._limit)
            with suppress(DamagedError):  # A file system without permissions shows every file as exposed.
                return locks.use(path)
        return None

    @cached_property
    def _stored(self) -> dict[str, tuple[str, int]]:
        """The pack and offset of every tensor in the cache, by digest."""
        return {
            digest: (path.stem, offset)
            for path in self._folder.files("pack")
            for digest, offset in packs.read_index(path).items()
        }

    @cached_property
    def _builder(self) -> packs.PackBuilder:
        return packs.PackBuilder(self._new_file())

    def _new_file(self) -> PartialFile:
        return self._resources.enter_context(closing(PartialFile.anywhere(self._folder, self._charge)))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._closed:
            raise ValueError("this writer is closed")
        try:
            yield
        except OSError as error:
            self.close()
            raise StolonError(
                f"Cannot store the compiled model in the cache at {self._folder.path}: "
                f"{error.strerror or error}. Free some space (`stolon cache clear` may do), "
                "or set STOLON_CACHE_DIR to another folder."
            ) from error


def _chunks(array: np.ndarray) -> Iterator[memoryview]:
    """An array's bytes in C order, never copying more than a chunk at once, nor leaving them mapped."""
    if array.flags.c_contiguous or array.nbytes <= _CHUNK_BYTES:
        for _, piece in pieces.pieces(np.ascontiguousarray(array).reshape(-1).view(np.uint8)):
            yield piece.data
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        for half in np.array_split(array, 2):
            yield from _chunks(half)
