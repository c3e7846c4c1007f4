"""Models on the Hugging Face Hub."""

import glob
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from stolon.core.errors import InputError, ModelError
from stolon.storage.source import Source
from stolon.system import forks

SCHEME = "hf://"
# As huggingface_hub writes it: only the Hub's own refs keep their slashes, and any other has %2F for them.
_REPOSITORY = r"hf://(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?+"
_ADDRESS = re.compile(_REPOSITORY + "/(?P<file>[^/].*)")
_FOLDER = re.compile(_REPOSITORY + "(/(?P<folder>.*))?")


class HubSource(Source):
    """A model in the Hugging Face cache. Its external data is downloaded by the names that it gives."""

    def __init__(self, address: str) -> None:
        if not (parts := _ADDRESS.fullmatch(address)):
            raise InputError(f"{address!r} should have the form hf://owner/repository[@revision]/file.onnx")
        self._repository, file = parts["repository"], posixpath.normpath(parts["file"])
        path = self._download(file, parts["revision"] and unquote(parts["revision"]))
        # A snapshot is named by its commit. The data must be of that one, even if the branch moves on.
        self._commit, self._folder = path.parents[file.count("/")].name, posixpath.dirname(file)
        super().__init__(path)

    def foresee(self, locations: Iterable[str]) -> None:
        """So that no run waits for a download, not even the first to take some branch."""
        for location in dict.fromkeys(locations):
            self.weights_file(location)

    def _fetch(self, location: str) -> None:
        self._download(posixpath.normpath(posixpath.join(self._folder, location)), self._commit)

    def _download(self, file: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download  # slow to import, and most models are local

        with _asking_for(file, self._repository, revision):
            return Path(hf_hub_download(self._repository, file, revision=revision))


def open_folder(address: str, wanted: Iterable[str]) -> tuple[Path, str, list[str]]:
    """Downloads those of the `wanted` files that a folder has.

    Returns where they lie, the folder's address at that very commit, and the names of all its files.
    """
    from huggingface_hub import list_repo_files, snapshot_download

    if not (parts := _FOLDER.fullmatch(address)):
        raise InputError(f"{address!r} should have the form hf://owner/repository[@revision][/folder]")
    repository, revision = parts["repository"], parts["revision"] and unquote(parts["revision"])
    prefix = posixpath.normpath(f"/{parts['folder'] or ''}/x").lstrip("/").removesuffix("x")
    with _asking_for("the files", repository, revision):
        patterns = [glob.escape(prefix + name) for name in wanted]
        snapshot = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    try:
        names = list_repo_files(repository, revision=snapshot.name)
    except Exception:  # the Hub is out of reach, so the snapshot too came from the cache
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
    inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    return snapshot / prefix, f"{SCHEME}{repository}@{snapshot.name}/{prefix}".rstrip("/"), inside


@contextmanager
def _asking_for(file: str, repository: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    forks.wait_ahead_of("filelock")  # the compiler asks for external data
    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"the repository {repository} has no revision {revision}") from error
    except Exception as error:  # those of its HTTP client and of Xet share no other base
        is_uncached = isinstance(error, errors.LocalEntryNotFoundError)  # and the Hub is out of reach
        if isinstance(error, errors.EntryNotFoundError) and not is_uncached:
            raise ModelError(f"the repository {repository} has no file {file}") from error
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(f"cannot download {file} from {repository}: {reason}") from error
