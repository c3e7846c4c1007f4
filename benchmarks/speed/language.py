"""Time a language model's prompt and decoding beside ONNX Runtime GenAI, which wrote its folder.

It needs the package onnxruntime-genai.
"""

import argparse
import json
import time
from collections.abc import Callable
from statistics import median

import numpy as np

import stolon
from benchmarks.checks import describe_setup
from stolon.cli.timing.race import rotated

NEW_TOKENS = 64

Rates = tuple[float, float]  # tokens a second: of the prompt, and of what follows it
Engine = Callable[[list[int]], Rates]


def stolon_engine(folder: str, threads: int) -> Engine:
    lm = stolon.LanguageModel(folder, threads=threads)

    def seconds(prompt: list[int], new: int) -> float:
        start = time.perf_counter()
        lm.generate(prompt, min_new_tokens=new, max_new_tokens=new, temperature=0)
        return time.perf_counter() - start

    def rates(prompt: list[int]) -> Rates:
        # Reversed, so that the second request cannot reuse the first one's cache.
        reading, whole = seconds(prompt, 1), seconds(prompt[::-1], 1 + NEW_TOKENS)
        return len(prompt) / reading, NEW_TOKENS / (whole - reading)

    return rates


def genai_engine(folder: str, threads: int) -> Engine:
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def rates(prompt: list[int]) -> Rates:
        settings, length = genai.GeneratorParams(model), len(prompt) + NEW_TOKENS + 2
        settings.set_search_options(max_length=length, min_length=length, do_sample=False)
        generator, start = genai.Generator(model, settings), time.perf_counter()
        generator.append_tokens(np.array(prompt))
        generator.generate_next_token()
        first = time.perf_counter()
        for _ in range(NEW_TOKENS):
            generator.generate_next_token()
        return len(prompt) / (first - start), NEW_TOKENS / (time.perf_counter() - first)

    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--prompts", type=int, nargs="+", default=[256, 2048], help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    given = parser.parse_args()
    engines = {"stolon": stolon_engine, "genai": genai_engine}
    ready = {name: start(given.folder, given.threads) for name, start in engines.items()}
    random = np.random.default_rng(0)
    print(describe_setup(["onnxruntime-genai"]))
    for engine in ready.values():
        engine(random.integers(100, 20000, 16).tolist())  # a warm-up
    for length in given.prompts:
        rounds: dict[str, list[Rates]] = {name: [] for name in ready}
        for number in range(given.rounds):
            prompt = random.integers(100, 20000, length).tolist()
            for name in rotated(list(ready), number):
                rounds[name].append(ready[name](prompt))
                time.sleep(0.2)  # so that its threads stop spinning
        for part, label in enumerate(("prompt", "decoding")):
            ours, theirs = ([rates[part] for rates in each] for each in rounds.values())
            ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
            figures = f"{median(ours):6.0f} tokens a second to GenAI's {median(theirs):4.0f}"
            print(f"{length:5} {label:9} {figures}, {ratio:.2f} times as fast")
