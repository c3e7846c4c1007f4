"""Where a model comes from."""

from dataclasses import dataclass
from pathlib import Path

from stolon.core.errors import ModelError


@dataclass(frozen=True)
class Source:
    """A model's file, or its bytes."""

    content: Path | bytes

    def __str__(self) -> str:
        return str(self.content) if isinstance(self.content, Path) else "the model"

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        try:
            return self.content.read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {self}: {error.strerror}") from error

    def weights_file(self, location: str) -> Path:
        """The file of external data that the model calls `location`."""
        if not isinstance(self.content, Path):
            raise ModelError(
                f"the model keeps weights in {location!r}, so load it by its path, not from memory"
            )
        folder = self.content.absolute().parent
        file = (folder / location).resolve()
        # In the Hugging Face cache, the model and its weights are both links into one folder of blobs.
        if not any(file.is_relative_to(home) for home in (folder.resolve(), self.content.resolve().parent)):
            raise ModelError(f"{self} keeps weights in {location!r}, which lies outside its folder")
        if not file.is_file():
            raise ModelError(f"{self} keeps weights in {location!r}, which is missing from {folder}")
        return file
