"""Check four-bit SmolLM2 in two stages: its tokens, each stage's weights, and sixteen requests' throughput.

Building the model needs `make .venv/.pytorch`. Exits with 1 on a miss.
"""

import re
import time
from argparse import ArgumentParser
from statistics import median

import numpy as np

import stolon
from benchmarks.checks import add_rounds, check, describe_setup, exit_status
from benchmarks.models import smollm2
from stolon.cli.timing.race import rotated

REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 16, 16, 48
LEAST_SPEEDUP, MOST_WEIGHTS = 1.3, 0.65


def replies(lm: stolon.LanguageModel, seed: int) -> tuple[list[list[int]], float]:
    """With the new tokens in a second. Each round has new prompts, so that no cache is reused."""
    prompts = np.random.default_rng(seed).integers(100, 20_000, (REQUESTS, PROMPT_TOKENS)).tolist()
    start, lengths = time.perf_counter(), dict.fromkeys(("min_new_tokens", "max_new_tokens"), NEW_TOKENS)
    futures = [lm.submit(prompt, temperature=0, **lengths) for prompt in prompts]  # type: ignore[arg-type]
    return [future.result().tokens for future in futures], REQUESTS * NEW_TOKENS / (
        time.perf_counter() - start
    )


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=smollm2.SIZES, default="360M")
    add_rounds(parser, 5)
    arguments = parser.parse_args()
    folder = smollm2.genai_folder(arguments.size)
    print(describe_setup([]))
    with (
        stolon.LanguageModel(folder, threads=1) as one,
        stolon.LanguageModel(folder, stages=2, threads=1) as two,
    ):
        whole, parts = (lm._decoder._model.summary() for lm in (one, two))
        models = {"one": one, "two": two}
        rounds = [
            {name: replies(models[name], seed) for name in rotated([*models], seed)}
            for seed in range(arguments.rounds)
        ]
    shares = [int(re.findall(r"\((\d+) bytes", entry)[0]) / whole.weight_bytes for entry in parts.stages]
    alone, staged = (np.array([results[name][1] for results in rounds]) for name in models)
    return exit_status(
        [
            check(
                all(x["one"][0] == x["two"][0] for x in rounds), "two stages give the tokens of one process"
            ),
            check(
                max(shares) <= MOST_WEIGHTS,
                f"the stages hold {shares[0]:.0%} and {shares[1]:.0%} of the weights ({MOST_WEIGHTS:.0%})",
            ),
            check(
                median(staged / alone) >= LEAST_SPEEDUP,
                f"{REQUESTS} requests get {median(staged):.0f} tokens a second in two stages, and "
                f"{median(alone):.0f} on one thread: {median(staged / alone):.2f} times ({LEAST_SPEEDUP})",
            ),
        ]
    )
