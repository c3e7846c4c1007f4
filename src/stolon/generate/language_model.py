"""`stolon.LanguageModel`."""

import os
import queue
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from stolon.core.errors import InputError
from stolon.core.memo import cached_property
from stolon.generate.batch import RunningBatch
from stolon.generate.folder import ModelFolder
from stolon.generate.generation import Generation, Reply
from stolon.generate.loading import load_decoder
from stolon.generate.settings import GenerationSettings
from stolon.generate.tokenizer import Prompt, Tokenizer
from stolon.runtime.executor.request import Deadline, never
from stolon.system import forks
from stolon.system.finalisers import finalise
from stolon.system.waits import SturdyFuture

if TYPE_CHECKING:
    from stolon.generate.grammar import SchemaMatcher


class LanguageModel:
    """Generates text with the decoder in a folder, or at `"hf://owner/repository[@revision][/folder]"`.

    `file` chooses among several models there, and `options` are those of `stolon.load`. Any number of threads
    may use it at once. A request gives the same tokens whatever runs beside it, and whatever ran before.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, file: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        folder = ModelFolder(model, file)
        self._tokenizer, self._defaults = Tokenizer(folder), GenerationSettings.of(folder)
        self._decoder = load_decoder(folder, options)
        self._batch = RunningBatch(self._decoder)
        self.name, self.context_length = folder.name, folder.context_length()
        self.has_chat_template = self._tokenizer.template_source is not None

    def generate(self, prompt: Prompt, **settings: Any) -> Reply:
        """`prompt` is text, a list of chat messages, or a list of token ids.

        The settings are `max_new_tokens`, `min_new_tokens`, `temperature`, `top_k`, `top_p`,
        `repetition_penalty`, `stop`, `json_schema`, `seed` and `timeout`. The folder's own are the defaults.
        """
        future = SturdyFuture[Reply]()
        try:
            self._start(future, prompt, **settings)
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[str, None, None]:
        """The reply's text, in pieces as it is written. To close or drop the iterator cancels the request."""
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        future = SturdyFuture[Reply]()
        future.add_done_callback(lambda _: pieces.put(None))

        def next_piece() -> str | None:
            future.require_reachable()
            return None if future.done() and pieces.empty() else pieces.get()

        def read() -> Generator[str, None, None]:
            try:
                yield ""
                while (piece := next_piece()) is not None:  # `yield from` would not look for Ctrl-C
                    yield piece
                future.result()
            finally:
                future.cancel()

        next(reader := read())  # one that has not started would skip its `finally`
        # Ctrl-C may cut that `finally` short. Weakly, since the future's error may lead back to the reader.
        finalise(reader, lambda held: (x := held()) and x.cancel(), weakref.ref(future), at_exit=False)
        try:
            self._start(future, prompt, on_text=pieces.put, **settings)
        except BaseException:
            future.cancel()
            raise
        return reader

    def submit(
        self, prompt: Prompt, *, on_text: Callable[[str], object] | None = None, **settings: Any
    ) -> Future[Reply]:
        """Starts a request, or raises if it is wrong or can never fit. It can be cancelled until it is done.

        `on_text` gets each new piece of text. It runs on the thread that generates, so it must not wait.
        """
        future = SturdyFuture[Reply]()
        try:
            self._start(future, prompt, on_text=on_text, **settings)
        except BaseException:  # after Ctrl-C, nobody else could cancel it
            future.cancel()
            raise
        return future

    def _start(
        self,
        future: Future[Reply],
        prompt: Prompt,
        /,
        on_text: Callable[[str], object] | None = None,
        **settings: Any,
    ) -> None:
        """The caller has the future first, and so can cancel it wherever Ctrl-C lands."""
        if on_text is not None and not callable(on_text):
            raise InputError(f"on_text must be a function, not {type(on_text).__name__}")
        chosen, vocabulary_size = self._defaults.updated(settings), self._decoder.vocabulary_size
        deadline = never if chosen.timeout is None else Deadline(chosen.timeout)
        tokens = self._tokenizer.encode(prompt, vocabulary_size, self.context_length)
        least, most = self._lengths(len(tokens), chosen, is_asked=settings.get("max_new_tokens") is not None)
        most, footprint = self._decoder.fit(len(tokens), least, most)
        schema = None if chosen.json_schema is None else self._new_matcher(chosen.json_schema)
        chosen = replace(chosen, max_new_tokens=most)
        generation = Generation(tokens, chosen, self._tokenizer, vocabulary_size, schema, on_text)
        self._batch.submit(future, generation, footprint, deadline)

    def close(self) -> None:
        """Frees the model. Requests in flight fail."""
        self._batch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _lengths(self, prompt_length: int, settings: GenerationSettings, is_asked: bool) -> tuple[int, int]:
        """How many new tokens must fit, and how many may. Only a default length gives way."""
        most = settings.max_new_tokens or self.context_length
        if is_asked and settings.min_new_tokens > most:
            raise InputError(f"min_new_tokens is {settings.min_new_tokens}, but max_new_tokens only {most}")
        least = most if is_asked else max(settings.min_new_tokens, 1)
        if prompt_length + least > self.context_length:
            raise InputError(
                f"a prompt of {prompt_length} tokens and {least} more would pass the model's context of "
                f"{self.context_length} tokens"
            )
        return least, min(max(least, most), self.context_length - prompt_length)

    @cached_property
    def _new_matcher(self) -> Callable[[dict[str, Any]], "SchemaMatcher"]:
        with forks.excluded():
            from stolon.generate.grammar import SchemaMatcher, token_trie  # and with them llguidance

        return partial(SchemaMatcher, token_trie(self._tokenizer))
