"""One request, from its prompt to its reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from stolon.core.dtypes import Array
from stolon.generate.sampling import Sampler
from stolon.generate.settings import GenerationSettings
from stolon.generate.text_stream import TextStream
from stolon.generate.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stolon.generate.grammar import SchemaMatcher


@dataclass(frozen=True)
class Reply:
    """The new part alone. The end token or stop string that ended it is in `tokens`, and not in `text`."""

    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int


class Generation:
    """Takes logits until it has a reply. It knows nothing of how they are computed."""

    def __init__(
        self,
        prompt: list[int],
        settings: GenerationSettings,
        tokenizer: Tokenizer,
        vocabulary_size: int,
        schema: "SchemaMatcher | None",
        on_text: Callable[[str], object] | None,
    ) -> None:
        self.prompt, self._settings, self._schema, self._on_text = prompt, settings, schema, on_text
        self.tokens: list[int] = []
        self._pieces: list[str] = []
        self._sampler = Sampler(settings, prompt, vocabulary_size)
        self._stream = TextStream(tokenizer.decode, prompt, settings.stop)
        self._eos_tokens = [token for token in tokenizer.eos_tokens if 0 <= token < vocabulary_size]
        # A special token has no text in which a stop string could be found.
        self._end_tokens = {*self._eos_tokens, *tokenizer.special_tokens_among(settings.stop)}

    def advance(self, logits: Array) -> Reply | None:
        """Adds one token."""
        if len(self.tokens) < self._settings.min_new_tokens:
            logits[self._eos_tokens] = -np.inf
        if self._schema:
            self._schema.constrain(logits)
        self.tokens.append(token := self._sampler.choose(logits))
        if self._schema:
            self._schema.accept(token)
        is_end = token in self._end_tokens
        is_complete = is_end or bool(self._schema and self._schema.is_complete)
        is_full = len(self.tokens) == self._settings.max_new_tokens
        if piece := self._stream.add([] if is_end else [token], is_last=is_complete or is_full):
            self._pieces.append(piece)
            if self._on_text:
                self._on_text(piece)
        has_stopped = is_complete or self._stream.has_stopped
        if not (has_stopped or is_full):
            return None
        return Reply(
            "".join(self._pieces), self.tokens, "stop" if has_stopped else "length", len(self.prompt)
        )
