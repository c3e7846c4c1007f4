"""Models on the Hugging Face Hub."""

import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from stolon.core.errors import InputError, ModelError
from stolon.storage.source import Source
from stolon.system import forks

SCHEME = "hf://"
# As huggingface_hub writes it: only the Hub's own refs keep their slashes, and any other has %2F for them.
_ADDRESS = re.compile(
    r"hf://(?P<repository>[^/@]+/[^/@]+)"
    r"(@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?+/(?P<file>[^/].*)"
)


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
        from huggingface_hub import errors, hf_hub_download  # slow to import, and most models are local

        forks.wait_ahead_of("filelock")  # the compiler asks for external data
        try:
            return Path(hf_hub_download(self._repository, file, revision=revision))
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"the repository {self._repository} has no revision {revision}") from error
        except errors.RemoteEntryNotFoundError as error:
            raise ModelError(f"the repository {self._repository} has no file {file}") from error
        except Exception as error:  # those of its HTTP client and of Xet share no other base
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise ModelError(f"cannot download {file} from {self._repository}: {reason}") from error
