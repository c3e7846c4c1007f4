"""Compare gradients and optimizers with PyTorch's in float64.

Exits with 1 on a miss.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

import stolon
from benchmarks.checks import check, parser_for, run_checks
from benchmarks.models import twins
from benchmarks.models.cases import noise, sentences
from benchmarks.models.zoo import model_path
from stolon.core.dtypes import Array

SAME_WEIGHT = 1e-5  # the exporter and PyTorch round differently as they fold a BatchNorm
SHARE_OF_ALL = 1e-6  # some gradients, such as those of attention's key biases, are zero but for rounding
STEPS = 6
MOST_DRIFT = 1e-4  # of the distance that an optimizer moved the weights

# A class of both libraries, its arguments, and the trainer's.
OPTIMIZERS: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("SGD", {"lr": 0.1}, {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}, {}),
    ("SGD", {"lr": 0.01, "weight_decay": 0.1, "maximize": True}, {}),
    ("SGD", {"lr": 0.1, "momentum": 0.5}, {"clip_norm": 0.5, "accumulate": 2}),
    ("Adam", {}, {}),
    ("Adam", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}, {}),
    ("Adam", {"betas": (0.9, 0.5), "amsgrad": True, "maximize": True}, {}),
    ("AdamW", {}, {}),
    ("AdamW", {"weight_decay": 2.0, "amsgrad": True}, {"clip_norm": 0.5, "accumulate": 3}),
]


def norm(*arrays: Array) -> float:
    return math.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays))


def pair_up(weights: Mapping[str, Array], net: Any) -> dict[str, tuple[Any, bool]]:
    """Each initializer's parameter and whether that is transposed. By value, since exporters lose names."""
    unpaired, pairs = dict(net.named_parameters()), {}
    for name, weight in weights.items():
        found = [
            (key, transposed)
            for key, parameter in unpaired.items()
            for transposed in ((False, True) if weight.ndim == 2 else (False,))
            if (value := _array(parameter, transposed)).shape == weight.shape
            and norm(value - weight) <= SAME_WEIGHT * norm(weight)
        ]
        if len(found) != 1:
            raise SystemExit(f"the initializer {name!r} should equal one parameter, but equals {found}")
        ((key, transposed),) = found
        pairs[name] = unpaired.pop(key), transposed
    if unpaired:
        raise SystemExit(f"no trained initializer equals the parameters {list(unpaired)}")
    return pairs


def _array(tensor: Any, transposed: bool = False) -> Array:
    array = np.asarray(tensor.detach())
    return array.T if transposed else array


def compare_gradients(name: str, twin: twins.Twin, batch: Mapping[str, Array], share: float) -> bool:
    with stolon.Trainer(model_path(name)) as trainer:
        weights, actual = trainer.weights(), trainer.gradients(batch)
    pairs = pair_up(weights, twin.net.double())
    for key, pair in pairs.items():
        _array(*pair)[...] = weights[key]
    twin.loss(batch).backward()
    expected = {key: _array(parameter.grad, transposed) for key, (parameter, transposed) in pairs.items()}
    errors, total = {key: actual[key] - expected[key] for key in pairs}, norm(*expected.values())
    used = {key: norm(errors[key]) / (share * norm(expected[key]) + SHARE_OF_ALL * total) for key in pairs}
    worst = max(used, key=used.__getitem__)
    return check(
        all(each <= 1 for each in used.values()),
        f"{name}: {len(pairs)} gradients have a relative error of {norm(*errors.values()) / total:.1e} "
        f"together; the worst, {worst}, has {used[worst]:.2g} of the error that r = {share:g} allows",
    )


def minilm() -> Iterator[bool]:
    random = np.random.default_rng(0)
    batch = sentences(random, 8, 64)
    batch["attention_mask"] = padding = (np.arange(64) < random.integers(8, 65, (8, 1))).astype(np.int64)
    batch["token_type_ids"] = random.integers(0, 2, (8, 64))
    batch["target"] = np.where(padding, random.integers(0, 384, (8, 64)), -100)
    yield compare_gradients("minilm", twins.minilm(), batch, 1e-4)


def resnet50() -> Iterator[bool]:
    random = np.random.default_rng(0)
    batch = {"pixel_values": noise(random, 2, 3, 224, 224), "target": random.integers(0, 1000, 2)}
    yield compare_gradients("resnet50", twins.resnet50(), batch, 1e-2)


def optimizers() -> Iterator[bool]:
    random = np.random.default_rng(0)
    batches = [twins.mlp_batch(random) for _ in range(STEPS)]
    for kind, arguments, options in OPTIMIZERS:
        optimizer = getattr(stolon, kind)(**arguments)
        with stolon.Trainer(twins.mlp_in_onnx(), optimizer=optimizer, **options) as trainer:
            start = trainer.weights()
            trainer.fit(batches, progress=False)
            actual = trainer.weights()
        expected = _train_in_pytorch(kind, arguments, batches, **options)
        moved = norm(*(expected[key] - start[key] for key in expected))
        drift = norm(*(actual[key] - expected[key] for key in expected)) / moved
        finding = f"{kind} {arguments | options}: {drift:.1e} of the way from PyTorch after {STEPS} steps"
        yield check(drift <= MOST_DRIFT, f"{finding} ({MOST_DRIFT:g})")


def _train_in_pytorch(
    kind: str,
    arguments: Mapping[str, Any],
    batches: list[dict[str, Array]],
    clip_norm: float = math.inf,
    accumulate: int = 1,
) -> dict[str, Array]:
    twin = twins.mlp()
    optimizer = getattr(torch.optim, kind)(twin.net.double().parameters(), **arguments)
    for step, batch in enumerate(batches, 1):
        (twin.loss(batch) / accumulate).backward()
        if step % accumulate == 0:
            torch.nn.utils.clip_grad_norm_(twin.net.parameters(), clip_norm)
            optimizer.step()
            optimizer.zero_grad()
    return {name: _array(parameter) for name, parameter in twin.net.named_parameters()}


CHECKS = {"optimizers": optimizers, "minilm": minilm, "resnet50": resnet50}


def main() -> int:
    arguments = parser_for(CHECKS, __doc__).parse_args()
    return run_checks(CHECKS, arguments.only)
