"""Check four-bit SmolLM2's speed, memory, start-up and accuracy, beside ONNX Runtime GenAI and llama.cpp.

It needs torch, transformers, onnx-ir, onnxruntime, onnxruntime-genai, gguf and llama-cpp-python. Let pip
compile the last for this processor, or it is no fair peer. The models stay in the zoo.
Exits with 1 on a miss.
"""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks.accuracy.logits import logit_errors
from benchmarks.checks import Checks, add_rounds, check, describe_setup, parser_for, run_checks
from benchmarks.models.smollm2 import SIZES, genai_folder, gguf_file, optimum_folder
from benchmarks.speed import generators
from benchmarks.speed.generators import GenAI, Generator, LlamaCpp, Stolon, TimedReply, random_prompt
from benchmarks.speed.startup import cold_start, warm_starts
from stolon.cli.timing.engine import TimingJob, run_once, start
from stolon.cli.timing.race import rotated

MIB = 1 << 20
PROMPT, SHORT_PROMPT, LONG_PROMPT = 256, 16, 2048
NEW_TOKENS = 1 + 64  # the first comes with the prompt
REQUESTS = 8
PAUSE_SECONDS = 0.2  # after which an engine's threads have stopped spinning
MOST_COLD_SECONDS = {"135M": 7.5, "360M": 12}

Rates = dict[str, list[float]]  # each engine's tokens a second, round by round


def decoding_rate(replies: Sequence[TimedReply]) -> float:
    """Of all the requests together, from when the last has read its prompt until the first has ended."""
    begin, end = max(x.seconds[0] for x in replies), min(x.seconds[-1] for x in replies)
    spans = [[moment for moment in x.seconds if begin <= moment <= end] for x in replies]
    if any(len(set(span)) < 2 for span in spans):
        return 0  # they never all decoded at once
    return sum((len(span) - span.count(span[0])) / (span[-1] - span[0]) for span in spans)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return median(our / their for our, their in zip(ours, theirs, strict=True))


def race(engines: Mapping[str, Generator], length: int, rounds: int) -> tuple[Rates, Rates]:
    """The rates of the prompt and of decoding."""
    random, replies = np.random.default_rng(0), {name: list[TimedReply]() for name in engines}
    for number in range(1 + rounds):  # the first is a warm-up
        prompt = random_prompt(random, length)
        for name in rotated(list(engines), number):
            replies[name].append(engines[name].generate(prompt, NEW_TOKENS))
            time.sleep(PAUSE_SECONDS)
    return (
        {name: [length / x.seconds[0] for x in each[1:]] for name, each in replies.items()},
        {name: [decoding_rate([x]) for x in each[1:]] for name, each in replies.items()},
    )


def against_the_fastest(label: str, rates: Rates, least: float) -> bool:
    fastest = max((name for name in rates if name != "Stolon"), key=lambda name: median(rates[name]))
    times = ratio(rates["Stolon"], rates[fastest])
    figures = ", ".join(f"{name} {median(each):.0f}" for name, each in rates.items())
    return check(times >= least, f"{label}: {times:.2f} times as fast ({least}); tokens a second: {figures}")


def speed(rounds: int) -> Iterator[bool]:
    for size, length in (("135M", PROMPT), ("135M", LONG_PROMPT), ("360M", PROMPT)):
        folder, file, context = genai_folder(size), gguf_file(size), length + NEW_TOKENS
        engines: dict[str, Generator] = {
            "Stolon": (ours := Stolon(folder)),
            "GenAI": GenAI(folder),
            "llama.cpp": LlamaCpp(file, context, flash_attention=False),
            "llama.cpp with flash attention": LlamaCpp(file, context, flash_attention=True),
        }
        with ours.model:
            prompt, decoding = race(engines, length, rounds)
        yield against_the_fastest(f"{size}, a prompt of {length}", prompt, 1.5)
        yield against_the_fastest(f"{size}, decoding after {length}", decoding, 1.3)


def batch(rounds: int) -> Iterator[bool]:
    # Two models, so that neither goes on from the caches that the other computed.
    single, shared = Stolon(genai_folder("360M")), Stolon(genai_folder("360M"))
    ways: dict[str, Callable[[list[list[int]]], list[TimedReply]]] = {
        "alone": lambda prompts: [single.generate(prompt, NEW_TOKENS) for prompt in prompts],
        "together": lambda prompts: shared.generate_together(prompts, NEW_TOKENS),
    }
    random, replies = np.random.default_rng(0), {name: list[list[TimedReply]]() for name in ways}
    with single.model, shared.model:
        for number in range(1 + rounds):  # the first is a warm-up
            prompts = [random_prompt(random, PROMPT) for _ in range(REQUESTS)]
            for name in rotated(list(ways), number):
                replies[name].append(ways[name](prompts))
                time.sleep(PAUSE_SECONDS)
    one = [median(decoding_rate([x]) for x in each) for each in replies["alone"][1:]]
    many = [decoding_rate(each) for each in replies["together"][1:]]
    prompt = [median(PROMPT / x.seconds[0] for x in each) for each in replies["alone"][1:]]
    times, least = ratio(many, one), min(3, 0.7 * ratio(prompt, one))
    yield check(
        times >= least,
        f"360M, {REQUESTS} requests at once: {times:.2f} times as fast as one ({least:.2f}); tokens a "
        f"second: together {median(many):.0f}, one {median(one):.0f}, its prompt {median(prompt):.0f}",
    )
    alone, together = ([x.tokens for each in replies[name] for x in each] for name in ways)
    same = sum(a == b for a, b in zip(alone, together, strict=True))
    yield check(same == len(alone), f"360M: {same} of {len(alone)} requests get the same tokens as alone")


def generation_job(size: str, length: int, new: int) -> TimingJob:
    feeds = {"prompt": np.array(random_prompt(np.random.default_rng(0), length))}
    return TimingJob(str(genai_folder(size)), feeds, {"new": new}, script=generators.__file__)


def memory(_: int) -> Iterator[bool]:
    for size in SIZES:
        with tempfile.TemporaryDirectory() as cache:
            job = replace(generation_job(size, PROMPT, NEW_TOKENS), environment={"STOLON_CACHE_DIR": cache})
            run_once("stolon", job)
            with start("stolon", job) as engine:
                peak = engine.take_turn(0)[1] / MIB
        file = sum(x.stat().st_size for x in genai_folder(size).glob("model.onnx*")) / MIB
        finding = f"{size}: a warm process peaks at {peak:.0f} MiB (the file's {file:.0f} + 180)"
        yield check(peak <= file + 180, finding)


def startup(rounds: int) -> Iterator[bool]:
    """From the start of a process, imports included, to its first token."""
    for size, most in MOST_COLD_SECONDS.items():
        cold = median(cold_start(generation_job(size, PROMPT, 1)) for _ in range(min(rounds, 3)))
        yield check(cold <= most, f"{size}, cold: the first token comes after {cold:.1f} s ({most})")
        for length in (SHORT_PROMPT, PROMPT):
            ours, theirs = warm_starts(("stolon", "genai"), generation_job(size, length, 1), rounds).values()
            times = ratio(ours, theirs)
            yield check(
                times <= 1,
                f"{size}, warm, a prompt of {length}: the first token comes after {median(ours):.2f} s "
                f"and GenAI's after {median(theirs):.2f} s, {times:.2f} times as long (1)",
            )


def accuracy(_: int) -> Iterator[bool]:
    for size in SIZES:
        for name, (ours, theirs) in logit_errors(genai_folder(size)).items():
            yield check(
                ours <= 1.1 * theirs,
                f"{size}, {name}: the logits are {ours:.4f} from float32's and ONNX Runtime's {theirs:.4f}, "
                f"{ours / theirs:.2f} times as far (1.1)",
            )


def optimum(rounds: int) -> Iterator[bool]:
    folder = genai_folder("135M", "fp32")
    exported, fused = Stolon(optimum_folder("135M")), Stolon(folder)
    peers: dict[str, Generator] = {"GenAI": GenAI(folder), "Stolon": fused}
    with exported.model, fused.model:
        _, decoding = race({"optimum": exported, **peers}, PROMPT, rounds)
    for name in peers:
        times = ratio(decoding["optimum"], decoding[name])
        yield check(
            times >= 0.8,
            f"135M in float32: Optimum's export decodes {median(decoding['optimum']):.0f} tokens a second "
            f"and {name} on GenAI's file {median(decoding[name]):.0f}, {times:.2f} times as fast (0.8)",
        )


CHECKS: Checks = {part.__name__: part for part in (speed, batch, memory, startup, accuracy, optimum)}


def main() -> int:
    parser = parser_for(CHECKS, __doc__)
    add_rounds(parser, 8)
    arguments = parser.parse_args()
    print(describe_setup(["onnxruntime", "onnxruntime-genai", "llama-cpp-python"]))
    return run_checks(CHECKS, arguments.only, arguments.rounds)
