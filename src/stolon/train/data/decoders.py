"""A language model in training: it reads whole texts, so its cache is empty and needs no feeds."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.core.ports import Port, Signature
from stolon.generate.folder import SMALL_FILES, USUAL_CONTEXT, ModelFolder
from stolon.loading import hub
from stolon.program.decoding import Decoding, paired_caches
from stolon.runtime.calls.feeds import dense_array
from stolon.system.files import as_path, expanded, replacing, writing
from stolon.train.checks import as_array
from stolon.train.losses.named import IGNORED

IDS, MASK, LABELS = "input_ids", "attention_mask", "labels"

# From the mask, which is 0 at padding.
_DEFAULTS: dict[str, Callable[[Array], Any]] = {
    MASK: lambda mask: mask,
    "position_ids": lambda mask: np.maximum(mask.cumsum(1) - 1, 0),
    "cache_position": lambda mask: np.arange(mask.shape[1]),
    "use_cache_branch": lambda mask: [False],
    "num_logits_to_keep": lambda mask: 0,  # which stands for all
}


class DecoderFeeds:
    def __init__(self, inputs: tuple[Port, ...], ids: Port, caches: Mapping[Port, tuple[Any, ...]]) -> None:
        self._ids, self._caches = ids, {port.name for port in caches}
        shapes = {**caches, **{port: ids.shape for port in inputs if port.name == MASK}}
        self.ports = tuple(replace(port, shape=shapes.get(port, port.shape)) for port in inputs)

    @classmethod
    def of(cls, signature: Signature, folder: ModelFolder | None) -> "DecoderFeeds | None":
        """None unless the model is a decoder. Without its folder, only a cache shows that."""
        ids = next((x for x in signature.inputs if x.name == IDS and len(x.shape or ()) == 2), None)
        caches = paired_caches(signature.inputs, signature.outputs)
        if not (ids and ids.shape and caches and all(caches.values())):
            return None
        decoding = folder.decoding() if folder else Decoding(USUAL_CONTEXT, None, None)
        shapes: dict[Port, tuple[Any, ...]] = {}
        for port in caches:
            sizes = decoding.cache_sizes(port, ids)
            if sizes.count(None) != 1:
                return None
            # Rows of a cache that follow the batch keep the batch's name.
            pairs = zip(sizes, port.shape or (), strict=True)
            shapes[port] = tuple(
                0 if n is None else ids.shape[0] if i == 0 and n == 1 and own != 1 else n
                for i, (n, own) in enumerate(pairs)
            )
        return cls(signature.inputs, ids, shapes)

    def supplies(self, port: Port) -> bool:
        return port.name in self._caches or port.name in _DEFAULTS

    def has_cache(self, feeds: Mapping[str, Any]) -> bool:
        return not self._caches.isdisjoint(feeds)

    def without_labels(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Nor a mask that the model does not take, which only marks what is not learned."""
        spare = {MASK, LABELS} - {port.name for port in self.ports}
        return {name: x for name, x in batch.items() if name not in spare}

    def completed(self, batch: Mapping[str, Any], target: str | None = None) -> dict[str, Any]:
        """With what was left out. Labels, or else the ids, are shifted to make a missing `target`."""
        if IDS not in batch:
            raise InputError(f"input {IDS!r} is missing; a language model's batch has {list(batch)}")
        ids, feeds = dense_array(self._ids, batch[IDS]), dict(batch)
        mask = as_array(MASK, batch.get(MASK, np.ones_like(ids)))
        labels = as_array(LABELS, batch.get(LABELS, ids)) if target else ids
        if ids.ndim != 2 or not ids.shape == mask.shape == labels.shape:
            shapes = {name: np.shape(batch[name]) for name in (IDS, MASK, LABELS) if name in batch}
            raise InputError(
                f"a language model's batch has arrays of one shape (texts, tokens), not {shapes}"
            )
        for port in (port for port in self.ports if port.name not in batch):
            if port.name in self._caches:
                feeds[port.name] = np.empty(
                    [n if isinstance(n, int) else len(ids) for n in port.shape or ()], port.dtype
                )
            elif port.name in _DEFAULTS:
                feeds[port.name] = np.asarray(_DEFAULTS[port.name](mask), port.dtype)
        if target and (target == LABELS or target not in batch):
            feeds = self.without_labels(feeds)
            feeds[target] = np.full(ids.shape, IGNORED, np.result_type(labels, np.int64))
            np.copyto(feeds[target][:, :-1], labels[:, 1:], where=(mask[:, 1:] != 0) & (mask[:, :-1] != 0))
        return feeds


def open_folder(model: object, file: str | os.PathLike[str] | None) -> ModelFolder | None:
    """None if `model` is no folder."""
    place = os.fsdecode(model) if isinstance(model, str | os.PathLike) else ""
    is_on_hub = place.startswith(hub.SCHEME) and not place.endswith(".onnx")
    if is_on_hub or (place and os.path.isdir(expanded(place))):  # noqa: PTH112  (it never raises)
        return ModelFolder(place, file)
    if file is not None:
        raise InputError("file= chooses among the models of a folder, and this model is no folder")
    return None


class FolderCopy:
    """All that a folder has beside its model. It is read at once, since the original may go."""

    def __init__(self, folder: ModelFolder) -> None:
        self._texts = {name: text for name in SMALL_FILES if (text := folder.text(name)) is not None}
        self._model = PurePosixPath(folder.config.get("filename", "model.onnx"))

    def check(self, path: str | os.PathLike[str]) -> Path:
        """Returns the model's place there."""
        folder = as_path("path", path)
        if self._model.is_absolute() or ".." in self._model.parts:
            raise InputError(
                f"cannot export to {folder}: the model's file {str(self._model)!r} lies outside it"
            )
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(
                f"cannot export to {folder}: it is a file, and a language model leaves in a folder"
            )
        if foreign := [x for x in SMALL_FILES if x not in self._texts and os.path.lexists(folder / x)]:
            raise InputError(f"cannot export to {folder}: its {foreign[0]} belongs to another model")
        return folder / self._model

    def write(self, path: str | os.PathLike[str], write_model: Callable[[Path], None]) -> None:
        model, folder = self.check(path), as_path("path", path)
        with writing(folder):
            model.parent.mkdir(parents=True, exist_ok=True)
            write_model(model)
            for name, text in self._texts.items():
                with replacing(folder / name, through_link=False) as temporary:
                    temporary.write_text(text, "utf-8", newline="")
