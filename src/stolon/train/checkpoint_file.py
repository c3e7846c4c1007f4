"""One checkpoint's file. docs/checkpoints.md has the format, which every later release must read."""

import stat
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.train.state import STATISTICS, VERSION, WEIGHTS, Snapshot

FORMAT = "stolon.checkpoint"
_TEXTS = ("model", "optimizer", "run")
_COUNTS = ("accumulate", "steps", "updates", "pending", "seed", "place", "since")
_OPTIONAL = ("places", "adapters")


def write(path: Path, snapshot: Snapshot) -> None:
    tensors = _by_key(snapshot)
    metadata = {name: str(getattr(snapshot, name)) for name in (*_TEXTS, *_COUNTS)}
    metadata |= {name: text for name in _OPTIONAL if (text := getattr(snapshot, name))}
    metadata["crc32"] = _checksum(metadata, tensors, tensors.__getitem__)
    path.touch()
    usual_mode = stat.S_IMODE(path.stat().st_mode)
    save_file(tensors, path, {"format": FORMAT, "version": str(VERSION), **metadata})
    if stat.S_IMODE(path.stat().st_mode) != usual_mode:  # the library ignores the umask
        path.chmod(usual_mode)


def describe(path: Path) -> Snapshot:
    """All but the arrays."""
    with _opened(path) as file:
        return _header(path, file)


def restore(path: Path, current: Snapshot) -> Snapshot:
    """The tensors are read twice, one at a time: nothing changes unless all is well, and no copy is held."""
    with _opened(path) as file:
        saved, keys = _header(path, file), file.keys()
        if int(file.metadata()["version"]) == 1:  # whose runs never moved the running statistics
            current = replace(current, arrays=current.arrays | {STATISTICS: {}})
        tensors = _by_key(current)
        if difference := _difference(saved, keys, current):
            raise InputError(f"cannot resume from {path}: {difference}")

        def checked(key: str) -> Array:
            found: Array = file.get_tensor(key)
            if (found.dtype, found.shape) != (tensors[key].dtype, tensors[key].shape):
                raise _damaged(path, f"{key!r} has the wrong type or shape")
            return found

        if _checksum(file.metadata(), keys, checked) != file.metadata().get("crc32"):
            raise _damaged(path, "its checksum is wrong")
        for key, tensor in tensors.items():
            tensor[...] = file.get_tensor(key)
    return replace(saved, arrays=current.arrays)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        path.open("rb").close()  # the library reports every failure to open as a missing file
        with safe_open(path, "numpy", backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise _damaged(path, str(error)) from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def _header(path: Path, file: Any) -> Snapshot:
    metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise _damaged(path, "it is not marked as a Stolon checkpoint")
    try:
        if 1 <= (version := int(metadata["version"])) <= VERSION:
            metadata = metadata | {"since": "1"} if version == 1 else metadata
            texts: dict[str, Any] = {name: metadata[name] for name in _TEXTS}
            counts: dict[str, Any] = {name: int(metadata[name]) for name in _COUNTS}
            texts |= {name: metadata.get(name, "") for name in _OPTIONAL}
            return Snapshot(arrays={}, **texts, **counts)
    except (KeyError, ValueError) as error:
        raise _damaged(path, f"its metadata is incomplete ({error})") from error
    if version < VERSION:
        raise _damaged(path, f"there is no format version {version}")
    raise InputError(f"{path} has format version {version}, and this release reads {VERSION}: upgrade Stolon")


def _difference(saved: Snapshot, keys: list[str], current: Snapshot) -> str | None:
    if saved.model != current.model:
        return "it was saved for another model. Train the file that the run began with, not an export of it"
    if saved.optimizer != current.optimizer:
        return f"it was saved with the optimizer {saved.optimizer}, and this trainer has {current.optimizer}"
    if saved.accumulate != current.accumulate:
        return f"it was saved with accumulate={saved.accumulate}, and this trainer has {current.accumulate}"
    if saved.adapters != current.adapters:
        then, now = (x.adapters or "no LoRA" for x in (saved, current))
        return f"it was saved with {then}, and this trainer has {now}"
    if (before := len(saved.places.split()) or 1) != (after := len(current.places.split()) or 1):
        return f"the number of ranks was {before} when it was saved, and is {after} now"
    weights = {key.removeprefix(f"{WEIGHTS}/") for key in keys if key.startswith(f"{WEIGHTS}/")}
    if odd := sorted(weights ^ current.arrays[WEIGHTS].keys()):
        side = "there and not here" if odd[0] in weights else "here and not there"
        return f"it has other trainable weights: {odd[0]!r} is trained {side}"
    if odd := sorted(set(keys) ^ _by_key(current).keys()):
        side = "keeps" if odd[0] in keys else "lacks"
        return f"its optimizer had another momentum or amsgrad setting: it {side} {odd[0]!r}"
    return None


def _by_key(snapshot: Snapshot) -> dict[str, Array]:
    return {f"{buffer}/{name}": x for buffer, parts in snapshot.arrays.items() for name, x in parts.items()}


def _checksum(metadata: Mapping[str, str], keys: Iterable[str], tensor: Callable[[str], Array]) -> str:
    names = (name for name in (*_TEXTS, *_COUNTS, *_OPTIONAL) if name in metadata)
    crc = zlib.crc32(" ".join(metadata[name] for name in names).encode())
    for key in sorted(keys):
        crc = zlib.crc32(tensor(key).data, crc)
    return f"{crc:08x}"


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Move it away, and the checkpoint before it will be used")
