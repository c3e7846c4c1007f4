"""Where a model comes from."""

import os
from collections.abc import Callable, Iterable, Iterator
from io import FileIO
from pathlib import Path

from stolon.core.errors import ModelError
from stolon.storage.scratch import Scratch
from stolon.system import nameless
from stolon.system.file_access import open_file
from stolon.system.file_io import chunks, write_at

MOST_LINKS = 40  # as many as Linux follows


class Source:
    """A model's bytes, or its file and those of its external data.

    Files stay open, so that a variant can still be compiled after they were replaced or deleted.
    """

    def __init__(self, content: Path | bytes) -> None:
        self.weight_files: dict[str, FileIO] = {}  # by the location that the model gives
        self.on_open: Callable[[str, FileIO], object] = lambda location, file: None  # before any is read
        self._path = content.absolute() if isinstance(content, Path) else None
        self.content = _open(content) if isinstance(content, Path) else content
        self._copies: dict[FileIO, FileIO] = {}

    def __str__(self) -> str:
        return str(self._path or "the model")

    def read(self, scratch: Scratch) -> memoryview:
        if isinstance(self.content, bytes):
            return memoryview(self.content)
        return scratch.map(self._copies.get(self.content, self.content))

    def read_weights(self, location: str, scratch: Scratch) -> memoryview:
        file = self.weights_file(location)
        return scratch.map(self._copies.get(file, file))

    def keep_copies(self, folder: Path) -> None:
        """Read nameless copies of the open files from now on, if any disk can be written."""
        for file in (self.content, *self.weight_files.values()):
            if isinstance(file, FileIO) and (copy := nameless.on_disk(folder)):
                self._copies[file], copied = copy, 0
                for chunk in chunks(file.fileno()):
                    write_at(copy.fileno(), chunk, copied)
                    copied += len(chunk)

    def is_copied(self, file: FileIO) -> bool:
        return file in self._copies

    def weights_file(self, location: str) -> FileIO:
        if location not in self.weight_files:
            self.weight_files[location] = file = _open(self._locate(location))
            self.on_open(location, file)
        return self.weight_files[location]

    def foresee(self, locations: Iterable[str]) -> None:
        """Hears of all the files of weights that the model names, before any is read."""

    def close(self) -> None:
        for file in (self.content, *self.weight_files.values(), *self._copies.values()):
            if isinstance(file, FileIO):
                file.close()

    def _fetch(self, location: str) -> None:
        """Puts a file of weights in its place, if the model comes from elsewhere."""

    def _locate(self, location: str) -> Path:
        if self._path is None:
            raise ModelError(f"the model keeps weights in {location!r}, so load it by its path")
        folder = self._path.parent
        if "\0" in location:
            raise ModelError(f"{self} keeps weights in {location!r}, which is no file name")
        leaves = bool(Path(location).anchor) or Path(os.path.normpath(location)).parts[:1] == ("..",)
        if not leaves:
            self._fetch(location)
        file = _real(folder / os.fsdecode(location.encode()))  # it is UTF-8, whatever the locale
        if leaves or not any(map(file.is_relative_to, _homes(self._path))):
            raise ModelError(f"{self} keeps weights in {location!r}, which lies outside its folder")
        if not os.path.isfile(file):  # noqa: PTH113  (Path's raises if the name is too long)
            raise ModelError(f"{self} keeps weights in {location!r}, which is missing from {folder}")
        return file


def _homes(model: Path) -> Iterator[Path]:
    """Where links to a model's weights may lead: to the folders that the model's own links lead through.

    In the Hugging Face cache, a snapshot's files are links into the repository's folder of blobs, and
    a blob may be a link into a store that all repositories share.
    """
    for _ in range(MOST_LINKS):
        folder = _real(model.parent)
        yield folder
        store = folder.parent.parent / "blobs"
        if folder.name == "blobs" and (store / ".huggingface-shared-blobs").exists():
            yield store
        if not model.is_symlink():
            return
        model = folder / model.readlink()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links


def _open(path: Path) -> FileIO:
    try:
        return open_file(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from error
