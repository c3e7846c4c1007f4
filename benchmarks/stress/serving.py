"""Send `stolon serve` many requests at once, some of which hang up, and check its answers and memory."""

import argparse
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import openai

import stolon
from benchmarks.checks import check, describe_setup, exit_status

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "café", "日本"]
HANG_UP_EVERY = 5
ALLOWED_GROWTH_MIB = 8


@dataclass(frozen=True)
class Question:
    prompt: Any  # text or messages
    temperature: float
    seed: int
    tokens: int

    def answer_alone(self, lm: stolon.LanguageModel) -> str:
        length = {"min_new_tokens": self.tokens, "max_new_tokens": self.tokens}
        return lm.generate(self.prompt, temperature=self.temperature, seed=self.seed, **length).text

    def send(self, client: openai.OpenAI, name: str, **options: Any) -> Any:
        options |= {"model": name, "temperature": self.temperature, "seed": self.seed}
        options |= {"max_tokens": self.tokens, "extra_body": {"min_tokens": self.tokens}}
        if isinstance(self.prompt, str):
            return client.completions.create(prompt=self.prompt, **options)
        return client.chat.completions.create(messages=self.prompt, **options)


def random_question(rng: random.Random, most_tokens: int) -> Question:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 8)))
    prompt = rng.choice([text, [{"role": "user", "content": text}]])
    return Question(
        prompt, rng.choice([0, 0.8]), rng.randrange(2**32), rng.randint(most_tokens // 2, most_tokens)
    )


def text_of(response: Any) -> str:
    (choice,) = response.choices
    message = getattr(choice, "message", None) or getattr(choice, "delta", None)
    return (message.content or "") if message else str(choice.text)


@contextmanager
def running_server(*arguments: str) -> Iterator[tuple[subprocess.Popen[str], openai.OpenAI]]:
    """A server on a free port of loopback, and a client that uses no proxy and never tries again."""
    command = [sys.executable, "-m", "stolon", "serve", "--port", "0", "--api-key", "test", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            while not (line := process.stderr.readline()).startswith("serving "):
                print(line, end="", file=sys.stderr)
                if not line:
                    raise RuntimeError("the server did not start")
            url, direct = line.split()[-1], openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=url, api_key="test", max_retries=0, http_client=direct) as client:
                yield process, client
        finally:
            process.kill()


def resident_mib(pid: int) -> float:
    (kibibytes,) = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) / 1024


def is_right(number: int, question: Question, answer: str, client: openai.OpenAI, name: str) -> bool:
    """Every other request is streamed. One that hangs up is right if what it read begins the answer."""
    hangs_up = number % HANG_UP_EVERY == 0
    if number % 2:
        with question.send(client, name, stream=True) as stream:
            if hangs_up:
                return answer.startswith(text_of(next(stream)))
            return "".join(map(text_of, stream)) == answer
    if hangs_up:
        with suppress(openai.APITimeoutError):
            return text_of(question.send(client, name, timeout=openai.Timeout(60, read=0.005))) == answer
        return True
    return text_of(question.send(client, name)) == answer


def stress(model: str, file: str | None, requests: int, clients: int, tokens: int, seed: int) -> list[bool]:
    rng = random.Random(seed)
    questions = [random_question(rng, tokens) for _ in range(requests)]
    with stolon.LanguageModel(model, file=file) as lm:
        name, answers = lm.name, [question.answer_alone(lm) for question in questions]
    places = 2 * clients  # a client may be back before the server has seen it hang up
    flags = ["--max-requests", str(places), *(["--file", file] if file else [])]
    with running_server(model, *flags) as (process, client), ThreadPoolExecutor(clients) as pool:

        def ask(number: int) -> tuple[bool, float]:
            return is_right(number, questions[number], answers[number], client, name), resident_mib(
                process.pid
            )

        start = time.monotonic()
        verdicts, sizes = zip(*pool.map(ask, range(requests)), strict=True)
        print(f"{requests} requests from {clients} clients took {time.monotonic() - start:.1f} s")
        # It needs every place in the queue, so it is refused if any was not given back.
        everything = client.with_options(max_retries=1).completions
        choices = everything.create(model=name, prompt=WORDS[0], n=places, max_tokens=1).choices
        process.terminate()
        _, log = process.communicate(timeout=60)
    fifth = requests // 5
    early, late = median(sizes[fifth : 2 * fifth]), median(sizes[-fifth:])
    memory = f"resident MiB in the second fifth and the last: {early:.1f}, {late:.1f}"
    return [
        check(all(verdicts), f"{sum(verdicts)} of {requests} read what the model gives alone"),
        check(late - early <= ALLOWED_GROWTH_MIB, f"{memory} (at most {ALLOWED_GROWTH_MIB} more)"),
        check(len(choices) == places, f"all {places} places in the queue are free afterwards"),
        check(
            (process.returncode, log) == (0, ""), f"it stopped with status {process.returncode}, log {log!r}"
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a language model's folder, or hf://owner/repo")
    parser.add_argument("--file", help="where the folder holds several models")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=32, help="in the longest reply")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(describe_setup(["openai"]))
    return exit_status(stress(**vars(arguments)))
