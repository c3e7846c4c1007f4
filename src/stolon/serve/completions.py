"""Replies in OpenAI's shapes: one JSON object, or a stream of server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Any

from stolon import Reply
from stolon.serve.errors import ApiError
from stolon.serve.parameters import Parameters

# The number of a choice, with a piece of its text or, last of all, its whole reply.
Updates = AsyncIterator[tuple[int, str | Reply]]


class Completion:
    """Of plain text."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model_name: str, parameters: Parameters) -> None:
        self._parameters = parameters
        identifier = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._header = {"id": identifier, "created": int(time.time()), "model": model_name}

    async def whole(self, updates: Updates) -> dict[str, Any]:
        replies = {index: update async for index, update in updates if isinstance(update, Reply)}
        choices = [_choice(i, self._whole_text(x.text), x.finish_reason) for i, x in sorted(replies.items())]
        return {
            **self._header,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(replies),
        }

    async def events(self, updates: Updates) -> AsyncIterator[str]:
        begun: set[int] = set()
        replies: dict[int, Reply] = {}
        try:
            async for index, update in updates:
                if isinstance(update, Reply):
                    replies[index] = update
                text, reason = ("", update.finish_reason) if isinstance(update, Reply) else (update, None)
                yield self._chunk([_choice(index, self._piece(text, index not in begun), reason)])
                begun.add(index)
        except ApiError as error:  # the status has been sent, so clients look for this
            yield _event(error.body())
            return
        if self._parameters.streams_usage:
            yield self._chunk([], self._usage(replies))
        yield "data: [DONE]\n\n"

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> str:
        chunk = {**self._header, "object": self.chunk_object, "choices": choices}
        return _event(chunk | ({"usage": usage} if self._parameters.streams_usage else {}))

    def _usage(self, replies: Mapping[int, Reply]) -> dict[str, int]:
        """A prompt counts once, however many choices it has."""
        read = sum(reply.prompt_tokens for index, reply in replies.items() if index % self._parameters.n == 0)
        written = sum(len(reply.tokens) for reply in replies.values())
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _whole_text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _piece(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"text": text}


class ChatCompletion(Completion):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_text(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _piece(self, text: str, is_first: bool) -> dict[str, Any]:
        if is_first:
            return {"delta": {"role": "assistant", "content": text}}
        return {"delta": {"content": text} if text else {}}


def _choice(index: int, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _event(data: object) -> str:
    return f"data: {json.dumps(data)}\n\n"  # in ASCII, since some clients end a line at U+2028
