"""A language model's folder: which of its files is the model, and what the others say."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from stolon.core.errors import InputError, ModelError
from stolon.core.limits import MOST_ELEMENTS
from stolon.loading import hub
from stolon.program.decoding import Decoding
from stolon.system.files import expanded

SMALL_FILES = (
    *("config.json", "generation_config.json", "genai_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_USUAL_MODELS = ("model.onnx", "decoder_model_merged.onnx")
_CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
USUAL_CONTEXT = 2048  # where no file states one
ENCODER_DECODER = "is an encoder-decoder model, and only decoder-only models can generate"


class ModelFolder:
    """As Transformers, Optimum or ONNX Runtime GenAI writes it, on disk or on the Hub."""

    def __init__(self, place: str | os.PathLike[str], file: str | os.PathLike[str] | None) -> None:
        if not isinstance(place, str | os.PathLike) or not isinstance(file, str | os.PathLike | None):
            raise InputError("a language model is a folder or an hf:// address, and `file` a name in it")
        self._place = place = os.fsdecode(place)
        if place.endswith(".onnx") and not expanded(place).is_dir():
            raise ModelError(f"{place} is a file: give the folder with tokenizer.json, and this as `file`")
        if place.startswith(hub.SCHEME):
            self._path, root, names = hub.open_folder(place, SMALL_FILES)
            self.name = place.split("/")[3].partition("@")[0]
        else:
            self._path = Path(os.path.abspath(expanded(place)))  # noqa: PTH100  (`resolve` follows links)
            if not place or not self._path.is_dir():
                raise ModelError(f"there is no folder {place!r}; one on the Hub is hf://owner/repository")
            root, self.name = str(self._path), self._path.name
            found = (*self._path.glob("*.onnx"), *self._path.glob("onnx/*.onnx"))
            names = [path.relative_to(self._path).as_posix() for path in found]

        config, genai = self.json("config.json"), self.json("genai_config.json")
        genai_model = self._section(genai, "model")
        # GenAI's names for sizes are mostly Transformers', so one table holds both.
        self.config = config | self._section(config, "text_config") | genai_model
        self.config |= self._section(genai_model, "decoder")
        self.generation_config = self._section(genai, "search") | self.json("generation_config.json")
        self.tokenizer_config = self.json("special_tokens_map.json") | self.json("tokenizer_config.json")
        if config.get("is_encoder_decoder") or "encoder" in genai_model:
            raise ModelError(f"{self} {ENCODER_DECODER}")
        if not isinstance(stated := self.config.get("filename", ""), str):
            raise ModelError(f"filename in {self} should be text, not {stated!r}")
        self.model = f"{root}/{self._choose(names, file or stated)}"

    def __str__(self) -> str:
        return self._place

    def text(self, name: str) -> str | None:
        """None if there is no such file."""
        try:
            return (self._path / name).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read {name} in {self} as UTF-8 text: {error}") from error

    def json(self, name: str) -> dict[str, Any]:
        """Without its nulls, and empty if there is no such file."""
        try:
            content = {} if (text := self.text(name)) is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{name} in {self} is not valid JSON: {error}") from error
        return self._section({name: content}, name)

    def size(self, *keys: str) -> int | None:
        """The first of these that the configuration has."""
        for key in filter(self.config.__contains__, keys):
            return self._whole(key, self.config[key])
        return None

    def context_length(self) -> int:
        stated = self.size(*_CONTEXT_KEYS) or USUAL_CONTEXT
        # LongRoPE turns every key anew once a text passes the original length, which voids the cache.
        rope = self._section(self.config, "rope_scaling") | self._section(self.config, "rope_parameters")
        if "long_factor" in rope:
            key = "original_max_position_embeddings"
            return min(stated, self.size(key) or self._whole(key, rope.get(key, stated)))
        if self.config.get("type") in ("phi3", "phimoe"):  # GenAI's files leave it to be told by the type
            return min(stated, 4096)
        return stated

    def decoding(self) -> Decoding:
        heads, head_size = self.size("num_attention_heads", "n_head"), self.size("head_size", "head_dim")
        if not head_size and heads and (width := self.size("hidden_size", "n_embd")):
            head_size = width // heads
        return Decoding(self.context_length(), self.size("num_key_value_heads") or heads, head_size)

    def windows(self) -> dict[int, int]:
        """The layers whose cache GenAI's builder has given a fixed number of positions, and that number."""
        window = self._section(self._section(self.config, "decoder"), "sliding_window")
        if not isinstance(layers := window.get("layers", []), list):
            raise ModelError(f"sliding_window's layers in {self} should be a list, not {layers!r}")
        numbers = [self._whole("each of sliding_window's layers", x, least=0) for x in layers]
        return {x: self._whole("sliding_window's window_size", window.get("window_size")) for x in numbers}

    def _whole(self, name: str, value: object, least: int = 1) -> int:
        if type(value) is not int or not least <= value <= MOST_ELEMENTS:
            raise ModelError(f"{name} in {self} should be a whole number from {least} to 2^40, not {value!r}")
        return value

    def _section(self, table: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(section := table.get(key, {}), dict):
            raise ModelError(f"{key} in {self} should be a JSON object, not {type(section).__name__}")
        return {name: value for name, value in section.items() if value is not None}

    def _choose(self, names: list[str], file: str | os.PathLike[str] | None) -> str:
        paths = sorted(path for path in map(PurePosixPath, names) if path.suffix == ".onnx")
        models = [str(path) for path in paths if str(path.parent) in (".", "onnx")]
        for wanted in [Path(file).as_posix()] if file else _USUAL_MODELS:
            for name in (wanted, f"onnx/{wanted}"):
                if name in names or os.path.isfile(self._path / name):  # noqa: PTH113  (`is_file` may raise)
                    return name
        if file:
            raise ModelError(f"{self} has no file {file}; its models are {', '.join(models) or 'none'}")
        if not models:
            raise ModelError(f"{self} has no .onnx file; export the model with Optimum or GenAI's builder")
        if len(models) > 1:
            raise ModelError(f"{self} holds several models, so choose one with `file`: {', '.join(models)}")
        return models[0]
