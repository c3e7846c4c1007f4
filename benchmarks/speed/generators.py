"""The engines that generate text. Each decodes greedily, and tells when it had each token.

It is also the program in an engine's process, so it imports an engine only to run it.
"""

import json
import os
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from runpy import run_path
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

THREADS = 2
INCOMPLETE = "\N{REPLACEMENT CHARACTER}"

Run = Callable[[Mapping[str, Any]], list[Any]]


class TimedReply(NamedTuple):
    tokens: list[int]
    seconds: list[float]  # from the request to each token


class Generator(Protocol):
    def generate(self, prompt: list[int], new: int) -> TimedReply: ...


class Stolon:
    def __init__(self, folder: Path) -> None:
        import stolon

        self._folder, self.model = folder, stolon.LanguageModel(folder, threads=THREADS)

    def generate(self, prompt: list[int], new: int) -> TimedReply:
        return self.generate_together([prompt], new)[0]

    def generate_together(self, prompts: Sequence[list[int]], new: int) -> list[TimedReply]:
        def note(pieces: list[tuple[float, str]], text: str) -> None:
            pieces.append((perf_counter() - start, text))

        streams: list[list[tuple[float, str]]] = [[] for _ in prompts]
        start = perf_counter()
        futures = [
            self.model.submit(prompt, on_text=partial(note, pieces), **_exactly(new))
            for prompt, pieces in zip(prompts, streams, strict=True)
        ]
        for future, pieces in zip(futures, streams, strict=True):
            future.result()
            note(pieces, "")  # for any last tokens that have no text
        return [self._timed(x.result().tokens, pieces) for x, pieces in zip(futures, streams, strict=True)]

    def _timed(self, tokens: list[int], pieces: list[tuple[float, str]]) -> TimedReply:
        """A token with no text of its own, such as half a character, has the time of the next piece."""
        times, texts = zip(*pieces, strict=True)
        ends = list(accumulate(map(len, texts[:-1])))
        before = (self._tokenizer.decode(tokens[:i]).rstrip(INCOMPLETE) for i in range(len(tokens)))
        return TimedReply(tokens, [times[bisect_right(ends, len(text))] for text in before])

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self._folder / "tokenizer.json"))


class GenAI:
    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime_genai as genai

        config, options = genai.Config(str(folder)), {"intra_op_num_threads": THREADS}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self._model = genai.Model(config)

    def generate(self, prompt: list[int], new: int) -> TimedReply:
        import onnxruntime_genai as genai

        settings, length = genai.GeneratorParams(self._model), len(prompt) + new
        settings.set_search_options(max_length=length, min_length=length, do_sample=False)
        generator, seconds, start = genai.Generator(self._model, settings), [], perf_counter()
        generator.append_tokens(np.array(prompt))
        for _ in range(new):
            generator.generate_next_token()
            seconds.append(perf_counter() - start)
        return TimedReply(generator.get_sequence(0)[len(prompt) :].tolist(), seconds)

    def text_of(self, reply: TimedReply) -> str:
        """Stolon's replies always have their text, so a start-up is timed to that."""
        import onnxruntime_genai as genai

        return str(genai.Tokenizer(self._model).decode(np.array(reply.tokens)))


class LlamaCpp:
    def __init__(self, file: Path, context: int, flash_attention: bool) -> None:
        from llama_cpp import Llama

        threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
        self._model = Llama(str(file), n_ctx=context, flash_attn=flash_attention, verbose=False, **threads)

    def generate(self, prompt: list[int], new: int) -> TimedReply:
        """It takes the highest logit itself, since the library's sampler would add to the time."""
        from llama_cpp import llama_get_logits_ith

        model, reply = self._model, TimedReply([], [])
        model.reset()
        start = perf_counter()
        for _ in range(new):
            model.eval(reply.tokens[-1:] or prompt)
            logits = np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            reply.tokens.append(int(logits.argmax()))
            reply.seconds.append(perf_counter() - start)
        return reply


def random_prompt(random: np.random.Generator, length: int) -> list[int]:
    """Each is new, since Stolon would reuse the cache of one that it has seen."""
    return list(random.integers(100, 20000, length).tolist())


def _exactly(new: int) -> dict[str, Any]:
    return {"min_new_tokens": new, "max_new_tokens": new, "temperature": 0}


def _load_stolon(folder: str, options: Mapping[str, Any]) -> Run:
    model = Stolon(Path(folder)).model  # with no second tokenizer, which would add to the time and the peak
    return lambda feeds: [model.generate(feeds["prompt"].tolist(), **_exactly(options["new"])).tokens]


def _load_genai(folder: str, options: Mapping[str, Any]) -> Run:
    generator = GenAI(Path(folder))
    return lambda feeds: [generator.text_of(generator.generate(feeds["prompt"].tolist(), options["new"]))]


if __name__ == "__main__":
    # The worker is run by its path, since to import it would add Stolon's imports to GenAI's start-up.
    package: Any = find_spec("stolon")
    worker = run_path(str(Path(package.origin).parent / "cli/timing/worker.py"))
    worker["main"]({"stolon": _load_stolon, "genai": _load_genai})
