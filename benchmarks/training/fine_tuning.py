"""Follow PyTorch and PEFT for 20 steps: with loss functions, parameter groups and LoRA.

It also trains a four-bit model under a memory limit, and runs the LoRA example. Exits with 1 on a miss.
"""

import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import stolon
from benchmarks.checks import check, describe_setup, parser_for, run_checks
from benchmarks.models import twins
from benchmarks.models.smollm2 import genai_folder, optimum_folder
from stolon.core.dtypes import Array
from stolon.core.sizes import format_size

STEPS, MOST_ERROR, LEARNING_RATE = 20, 1e-4, 1e-3
LIMIT, LONGEST_EXAMPLE = 384 << 20, 300
EXAMPLE = Path(__file__).parents[2] / "examples/lora_smollm2.py"
CLASS_WEIGHTS = [1.0 + number % 3 for number in range(10)]

Batch = Mapping[str, Any]


def log_softmax(x: Any) -> Any:
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def distillation(outputs: Batch, batch: Batch) -> Any:
    student, teacher = log_softmax(outputs["logits"] / 2), log_softmax(batch["teacher"] / 2)
    return 4 * np.sum(np.exp(teacher) * (teacher - student)) / student.shape[0]


def contrastive(outputs: Batch, batch: Batch) -> Any:
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (outputs["logits"], batch["teacher"]))
    return -np.mean(np.diagonal(log_softmax(a @ b.T / 0.1)))


def focal(outputs: Batch, batch: Batch) -> Any:
    picked = np.take_along_axis(log_softmax(outputs["logits"]), batch["target"][:, None], axis=1)
    return np.mean(-((1 - np.exp(picked)) ** 2) * picked)


def next_token(outputs: Batch, batch: Batch) -> Any:
    logs = log_softmax(outputs["logits"][:, :-1])
    return -np.mean(np.take_along_axis(logs, batch["input_ids"][:, 1:, None], axis=-1))


def distillation_in_pytorch(y: Any, batch: Batch) -> Any:
    teacher = (batch["teacher"] / 2).softmax(-1)
    return 4 * functional.kl_div((y / 2).log_softmax(-1), teacher, reduction="batchmean")


def contrastive_in_pytorch(y: Any, batch: Batch) -> Any:
    scores = functional.normalize(y) @ functional.normalize(batch["teacher"]).T / 0.1
    return functional.cross_entropy(scores, torch.arange(len(y)))


def focal_in_pytorch(y: Any, batch: Batch) -> Any:
    losses = functional.cross_entropy(y, batch["target"], reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def smoothed_in_pytorch(y: Any, batch: Batch) -> Any:
    return functional.cross_entropy(y, batch["target"], torch.tensor(CLASS_WEIGHTS), label_smoothing=0.1)


def next_token_in_pytorch(net: Any, batch: Batch) -> Any:
    return net(**batch, labels=batch["input_ids"]).loss


def follows(
    name: str,
    trainer: stolon.Trainer,
    optimizer: Any,
    loss_of: Callable[[Batch], Any],
    batches: Sequence[Batch],
) -> bool:
    expected = []
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_of({key: torch.from_numpy(array) for key, array in batch.items()})).backward()
        optimizer.step()
        expected.append(loss.item())
    error = np.abs(np.divide(trainer.fit(batches, progress=False), expected) - 1).max()
    return check(
        error <= MOST_ERROR, f"{name}: {len(batches)} losses differ by {error:.1e} at most ({MOST_ERROR})"
    )


def small_batches(keys: Sequence[str], *, is_soft: bool = False) -> list[dict[str, Array]]:
    """Of changing sizes."""
    random, batches = np.random.default_rng(0), []
    for rows in random.integers(2, 40, STEPS):
        batch = {"input": random.standard_normal((rows, 784), np.float32)}
        batch["teacher"] = random.standard_normal((rows, 10), np.float32)
        batch["target"] = np.exp(log_softmax(batch["teacher"])) if is_soft else random.integers(0, 10, rows)
        batches.append({key: batch[key] for key in ("input", *keys)})
    return batches


def losses() -> Iterator[bool]:
    smoothed = stolon.CrossEntropy(CLASS_WEIGHTS, label_smoothing=0.1)
    cases: dict[str, tuple[Any, Any, Any]] = {
        "distillation": (distillation, distillation_in_pytorch, small_batches(["teacher"])),
        "contrastive": (contrastive, contrastive_in_pytorch, small_batches(["teacher"])),
        "focal": (focal, focal_in_pytorch, small_batches(["target"])),
        "weights and smoothing": (smoothed, smoothed_in_pytorch, small_batches(["target"])),
        "soft targets": (smoothed, smoothed_in_pytorch, small_batches(["target"], is_soft=True)),
    }
    for name, (ours, theirs, batches) in cases.items():
        net, trainer = twins.mlp().net, stolon.Trainer(twins.mlp_in_onnx(), ours, stolon.AdamW(LEARNING_RATE))
        optimizer = torch.optim.AdamW(net.parameters(), LEARNING_RATE)
        yield follows(name, trainer, optimizer, lambda x, net=net, f=theirs: f(net(x["input"]), x), batches)  # type: ignore[misc]


def groups() -> Iterator[bool]:
    net = twins.mlp().net
    own: dict[str, Any] = {
        "*.bias": {"weight_decay": 0, "lr": 1e-2},
        "2.weight": {"betas": (0.5, 0.9), "amsgrad": True},
    }
    ours = stolon.AdamW(LEARNING_RATE, weight_decay=1, groups=[{"params": [x], **own[x]} for x in own])
    grouped = [
        {"params": [net[0].bias, net[2].bias], **own["*.bias"]},
        {"params": [net[2].weight], **own["2.weight"]},
        {"params": [net[0].weight]},
    ]
    theirs, trainer = (
        torch.optim.AdamW(grouped, LEARNING_RATE, weight_decay=1),
        stolon.Trainer(twins.mlp_in_onnx(), optimizer=ours),
    )
    batches = small_batches(["target"])
    yield follows(
        "groups", trainer, theirs, lambda x: functional.cross_entropy(net(x["input"]), x["target"]), batches
    )


def lora() -> Iterator[bool]:
    random = np.random.default_rng(0)
    batches = [{"input_ids": random.integers(100, 3000, (2, 16 + step))} for step in range(STEPS)]
    for name, loss in {"LoRA": "cross_entropy", "LoRA with a shifted loss": next_token}.items():
        with stolon.Trainer(optimum_folder("135M"), loss, stolon.AdamW(1e-4), lora=twins.LORA) as trainer:  # type: ignore[arg-type]
            twin = twins.smollm2_with_lora(trainer.weights())
            optimizer = torch.optim.AdamW(twin.net.parameters(), 1e-4)
            yield follows(name, trainer, optimizer, partial(next_token_in_pytorch, twin.net), batches)


def limit() -> Iterator[bool]:
    batch, runs = {"input_ids": np.random.default_rng(0).integers(100, 3000, (1, 512))}, []
    for memory_limit in (None, LIMIT):
        with stolon.Trainer(genai_folder("360M"), lora=twins.LORA, memory_limit=memory_limit) as trainer:
            first, start = trainer.step(batch), time.perf_counter()
            runs.append([first, trainer.step(batch), trainer.step(batch)])
            seconds, peak = (time.perf_counter() - start) / 2, trainer.memory_stats().peak_reserved
            print(
                f"with the limit {memory_limit and format_size(memory_limit)}, a step takes {seconds:.1f} s"
            )
    finding = f"four-bit SmolLM2-360M at 1x512 peaks at {format_size(peak)} ({format_size(LIMIT)})"
    yield check(
        peak <= LIMIT and runs[0] == runs[1] and runs[1][2] < runs[1][0], f"{finding}; losses {runs[1]}"
    )


def example() -> Iterator[bool]:
    import onnxruntime_genai as genai

    source, chats = genai_folder("135M"), runpy.run_path(str(EXAMPLE))["held_out"]
    with tempfile.TemporaryDirectory() as scratch:
        tuned, start = Path(scratch, "tuned"), time.perf_counter()
        subprocess.run(
            ["env", f"STOLON_CACHE_DIR={scratch}/cache", sys.executable, EXAMPLE, source, tuned], check=True
        )
        seconds = time.perf_counter() - start
        yield check(
            seconds <= LONGEST_EXAMPLE,
            f"the example takes {seconds:.0f} s with an empty cache ({LONGEST_EXAMPLE})",
        )
        peer, same = genai.Model(str(tuned)), 0
        with stolon.LanguageModel(tuned) as model:
            for chat in chats:
                prompt = model._tokenizer.tokens_of_chat(chat[:1])
                (settings := genai.GeneratorParams(peer)).set_search_options(
                    do_sample=False, max_length=len(prompt) + 32
                )
                (generator := genai.Generator(peer, settings)).append_tokens(prompt)
                while not generator.is_done():
                    generator.generate_next_token()
                text = model._tokenizer.decode(generator.get_sequence(0)[len(prompt) :].tolist())
                same += text == model.generate(prompt, max_new_tokens=32, temperature=0).text
    yield check(
        same == len(chats), f"ONNX Runtime GenAI gives the same reply to {same} of {len(chats)} prompts"
    )


CHECKS = {"losses": losses, "groups": groups, "lora": lora, "limit": limit, "example": example}


def main() -> int:
    arguments = parser_for(CHECKS, __doc__).parse_args()
    print(describe_setup(["torch", "peft"]))
    return run_checks(CHECKS, arguments.only)
