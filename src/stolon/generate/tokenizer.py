"""Between text and tokens."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import tokenizers

from stolon.core.errors import InputError, ModelError
from stolon.core.memo import cached_property
from stolon.generate.folder import ModelFolder
from stolon.system import forks

if TYPE_CHECKING:
    from stolon.generate.chat import ChatTemplate

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]
MOST_TOKENS = 10**7  # the library makes a table as long as the highest id, and aborts if it cannot


class Tokenizer:
    """A folder's tokenizer, with its chat template and the tokens that end a reply."""

    def __init__(self, folder: ModelFolder) -> None:
        if (definition := folder.text("tokenizer.json")) is None:
            raise ModelError(f"{folder} has no tokenizer.json; copy it from the model's repository")
        try:
            self._backend = _backend(definition)
        except Exception as error:  # before 1.0, the library raises nothing narrower
            raise ModelError(f"tokenizer.json in {folder} is not a tokenizer: {error}") from error
        self.definition, self.template_source = definition, _template_source(folder)
        named = {key: x for key, x in folder.tokenizer_config.items() if key.endswith("_token")}
        named = {key: x.get("content") if isinstance(x, dict) else x for key, x in named.items()}
        self._special_tokens = {key: x for key, x in named.items() if isinstance(x, str)}
        self.eos_tokens = self._eos_tokens(folder)

    def encode(self, prompt: Prompt, vocabulary_size: int, context_length: int | None = None) -> list[int]:
        """A text that is far too long for `context_length` is refused without being read to its end."""
        tokens: list[Any]
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if isinstance(prompt, str):
            tokens = self.tokens_of(self._unless_far_past(context_length, prompt))
        elif not isinstance(prompt, list | tuple):
            raise InputError(f"a prompt is text, or a list of messages or ids, not {type(prompt).__name__}")
        elif prompt and isinstance(prompt[0], Mapping):
            text = self._unless_far_past(context_length, self._template.render(prompt))
            tokens = self._encode(text, add_special_tokens=False)
        else:
            tokens = list(prompt)
        if not tokens:
            raise InputError("the prompt is empty")
        for token in tokens:
            if not ((type(token) is int or isinstance(token, np.integer)) and 0 <= token < vocabulary_size):
                given = reprlib.repr(token)
                raise InputError(f"the prompt has {given}, but token ids are from 0 to {vocabulary_size - 1}")
        return list(map(int, tokens))

    def tokens_of(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=True)

    def tokens_of_chat(self, messages: Sequence[Any], is_finished: bool = False) -> list[int]:
        """The template has its own special tokens."""
        return self._encode(self._template.render(messages, is_finished), add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def special_tokens_among(self, texts: Sequence[str]) -> set[int]:
        found = map(self._backend.token_to_id, texts)
        return {token for token in found if token is not None and not self.decode([token])}

    def _unless_far_past(self, context_length: int | None, text: str) -> str:
        """Tries ever longer starts of the text. The margin of a whole context covers the cut's effect."""
        length = 16 * context_length if context_length else len(text)
        while context_length and length < len(text):
            if (count := len(self._encode(text[:length], add_special_tokens=False))) > 2 * context_length:
                raise InputError(
                    f"a prompt whose start alone has {count} tokens would pass the model's context of "
                    f"{context_length} tokens"
                )
            length *= 4
        return text

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from error
        try:
            return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # such as for a word that it lacks, if it lacks its unknown token too
            raise ModelError(f"tokenizer.json cannot encode this text: {error}") from error

    @cached_property
    def _template(self) -> "ChatTemplate":
        if self.template_source is None:
            raise InputError("the model has no chat template, so give the prompt as text")
        with forks.excluded():
            from stolon.generate.chat import ChatTemplate  # plain text needs no Jinja2

        return ChatTemplate(self.template_source, self._special_tokens)

    def _eos_tokens(self, folder: ModelFolder) -> list[int]:
        stated = (folder.generation_config.get("eos_token_id"), folder.config.get("eos_token_id"))
        given: Any = next(
            (x for x in (*stated, self._special_tokens.get("eos_token")) if x not in (None, [])), []
        )
        listed = given if isinstance(given, list) else [given]
        texts = (x.encode(errors="backslashreplace").decode() if isinstance(x, str) else x for x in listed)
        tokens = [self._backend.token_to_id(x) if isinstance(x, str) else x for x in texts]
        if not all(type(token) is int for token in tokens):
            raise ModelError(f"eos_token_id in {folder} should be a token id or a list of them: {given!r}")
        return tokens


def _backend(definition: str) -> Any:
    """The file may ask for padding or truncation, and either would change a prompt."""
    if re.search(r":\s*[0-9]{8}", definition):  # seldom, which spares a warm start the parsing
        vocabulary = json.loads(definition)["model"].get("vocab")
        if isinstance(vocabulary, dict) and max(vocabulary.values(), default=0) >= MOST_TOKENS:
            raise ValueError(f"its ids must be below {MOST_TOKENS:,}")
    backend: Any = tokenizers.Tokenizer.from_str(definition)
    if hasattr(backend, "compile"):  # since tokenizers 1.0
        backend.padding = backend.truncation = None
        return backend.compile()
    backend.no_padding()
    backend.no_truncation()
    return backend


def _template_source(folder: ModelFolder) -> str | None:
    source = (
        folder.text("chat_template.jinja")
        or folder.json("chat_template.json").get("chat_template")
        or folder.tokenizer_config.get("chat_template")
    )
    if isinstance(source, list):
        source = {x.get("name"): x.get("template") for x in source if isinstance(x, dict)}
    if isinstance(source, dict):
        source = source.get("default")
    return source if isinstance(source, str) and source else None
