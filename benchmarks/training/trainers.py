"""The program in a training engine's process. Its feeds are several batches, stacked along a first axis."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import numpy as np

from stolon.cli.timing import worker
from stolon.core.dtypes import Array

LEARNING_RATE = 1e-4


def load_stolon(model: str, options: Mapping[str, Any]) -> worker.Run:
    import stolon

    trainer = stolon.Trainer(
        model,
        optimizer=getattr(stolon, options["optimizer"])(lr=LEARNING_RATE),
        threads=options["threads"],
        memory_limit=options.get("memory_limit"),
        lora=stolon.LoRA(**options["lora"]) if "lora" in options else None,
    )
    return _in_turn(trainer.step)


def load_pytorch(_: str, options: Mapping[str, Any]) -> worker.Run:
    import torch

    from benchmarks.models import twins

    torch.set_num_threads(options["threads"])
    twin = getattr(twins, options["twin"])(*([np.load(options["adapters"])] if "adapters" in options else []))
    optimizer = getattr(torch.optim, options["optimizer"])(twin.net.parameters(), LEARNING_RATE, fused=True)

    def step(batch: Mapping[str, Array]) -> float:
        optimizer.zero_grad()
        loss = twin.loss(batch)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return _in_turn(step)


def _in_turn(step: Callable[[Mapping[str, Array]], float]) -> worker.Run:
    """The first run steps through all the batches and gives their losses. Each later one is a single step."""
    batches: list[dict[str, Array]] = []
    turns = count()

    def run(feeds: Mapping[str, Array]) -> list[Any]:
        if batches:
            return [step(batches[next(turns) % len(batches)])]
        batches.extend(dict(zip(feeds, each, strict=True)) for each in zip(*feeds.values(), strict=True))
        return [np.array([step(batch) for batch in batches])]

    return run


if __name__ == "__main__":
    worker.main({"stolon": load_stolon, "pytorch": load_pytorch})
