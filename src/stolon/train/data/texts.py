"""A language model's examples as tokens, and as a batch."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from stolon.core.dtypes import I64, Array
from stolon.core.errors import InputError
from stolon.generate.folder import ModelFolder
from stolon.generate.tokenizer import Tokenizer
from stolon.train.data.decoders import IDS, LABELS, MASK
from stolon.train.losses.named import IGNORED

MOST_MERGED = 2  # of a prompt's last tokens, which may join with the first of its reply
_FORMS = (
    'a text, a list of messages, or a dict with "text", with "messages", or with "prompt" and "completion"'
)


class TokenizedText(NamedTuple):
    ids: Array
    labels: Array  # the ids that are learned, and IGNORED for the others


class TextEncoder:
    def __init__(self, folder: ModelFolder) -> None:
        self._tokenizer, self._context = Tokenizer(folder), folder.context_length()

    def encode(self, example: Any, max_length: int | None = None) -> TokenizedText:
        """All of a text is learned, but only the replies of a chat. Each has the token that ends it."""
        match example:
            case str(whole) | {"text": str(whole)} if not _has(example, "messages", "prompt"):
                ids, spans = self._ended(whole), [slice(1, None)]
            case {"prompt": str(prompt), "completion": str(completion)}:
                ids = self._ended(prompt + completion)
                spans = [slice(_shared_length(self._tokenizer.tokens_of(prompt), ids), None)]
            case {"prompt": [*prompt], "completion": [*completion]}:
                ids, spans = self._chat([*prompt, *completion], len(prompt), max_length)
            case [*messages] | {"messages": [*messages]}:
                ids, spans = self._chat(messages, 0, max_length)
            case _:
                is_dict = isinstance(example, Mapping)
                given = f"the keys {list(example)}" if is_dict else type(example).__name__
                raise InputError(f"an example is {_FORMS}, not {given}")
        labels = np.full(len(ids), IGNORED)
        for span in spans:
            labels[span] = ids[span]
        text = TokenizedText(np.array(ids[:max_length], I64), labels[:max_length])
        if len(text.ids) > self._context:
            raise InputError(
                f"it has {len(text.ids)} tokens, and the model takes {self._context}: set a maximum length"
            )
        if (text.labels[1:] == IGNORED).all():
            is_cut = len(ids) > len(text.ids)
            cause = "its first reply starts past the maximum length" if is_cut else "it is empty"
            raise InputError(f"it has nothing to learn: {cause}")
        return text

    def _ended(self, text: str) -> list[int]:
        ids, ends = self._tokenizer.tokens_of(text), self._tokenizer.eos_tokens
        return ids if ids and ids[-1] in ends else [*ids, *ends[:1]]

    def _chat(
        self, messages: Sequence[Any], first_learned: int, max_length: int | None
    ) -> tuple[list[int], list[slice]]:
        encode, spans = self._tokenizer.tokens_of_chat, []
        ids = encode(messages, is_finished=True)
        for turn, message in enumerate(messages):
            if message["role"] == "assistant" and turn >= max(first_learned, 1):
                prompt, through = encode(messages[:turn]), encode(messages[: turn + 1], is_finished=True)
                if (start := _shared_length(prompt, ids)) < len(prompt) - MOST_MERGED:
                    raise InputError(
                        "the chat template rewrites earlier turns, "
                        "so give each reply as a prompt and a completion in plain text"
                    )
                spans.append(slice(start, _shared_length(through, ids)))
                # The rest is cut off or refused, and each reply costs as much as all the turns before it.
                if start >= min(max_length or self._context, self._context):
                    break
        if not spans:
            raise InputError("it has nothing to learn: no reply has the role 'assistant'")
        return ids, spans


def padded_batch(texts: Sequence[TokenizedText]) -> dict[str, Array]:
    shape = len(texts), max(len(text.ids) for text in texts)
    batch = {IDS: np.zeros(shape, I64), MASK: np.zeros(shape, I64), LABELS: np.full(shape, IGNORED, I64)}
    for row, (ids, labels) in enumerate(texts):
        for name, values in ((IDS, ids), (MASK, 1), (LABELS, labels)):
            batch[name][row, : len(ids)] = values
    return batch


def _has(example: object, *keys: str) -> bool:
    return isinstance(example, Mapping) and any(example.get(key) is not None for key in keys)


def _shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
