"""Train freshly initialised PyTorch models from their exports, with the trainer's defaults, beside PyTorch.

Exporters merge such a model's equal tensors, and store its buffers like weights. Exits with 1 on a miss.
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

import stolon
from benchmarks.checks import check, exit_status

STEPS = 20
ROWS, LENGTH, WIDTH, HEADS, WORDS = 8, 12, 32, 4, 50
MOST_ERROR = 1e-4  # relative, of each loss and of the export's output


class Block(nn.Module):  # type: ignore[misc]
    """It has a mask and rotary frequencies as buffers, and an adapter that starts at zero."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.gain = nn.LayerNorm(WIDTH), nn.Parameter(torch.ones(WIDTH))
        self.project, self.merge = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.expand, self.reduce = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
        for parameter in (self.up.weight, self.merge.bias, self.reduce.bias):
            nn.init.zeros_(parameter)
        size = WIDTH // HEADS
        self.register_buffer("mask", torch.full((LENGTH, LENGTH), -1e9).triu(1))
        self.register_buffer("frequencies", 100 ** -(torch.arange(0, size, 2) / size))

    def forward(self, x: Tensor) -> Tensor:
        rows, length, _ = x.shape
        queries, keys, values = (
            self.project(self.norm(x)).view(rows, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        )
        angles = torch.arange(length)[:, None] * self.frequencies

        def rotated(heads: Tensor) -> Tensor:
            a, b = heads.chunk(2, -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

        scores = rotated(queries) @ rotated(keys).transpose(2, 3) / 3 + self.mask[:length, :length]
        x = x + self.merge((scores.softmax(-1) @ values).transpose(1, 2).flatten(2))
        y = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.gain
        return x + self.reduce(nn.functional.gelu(self.expand(y))) + self.up(self.down(y))


class Decoder(nn.Module):  # type: ignore[misc]
    """Its head is tied to its embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.embedding.weight = self.head.weight
        self.blocks, self.norm = nn.Sequential(Block(), Block()), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(x))))


class Encoder(nn.Module):  # type: ignore[misc]
    """PyTorch's own layers, which start as clones of one, over a table of sines."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, 0, "gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        angles = torch.arange(LENGTH)[:, None] * 1e4 ** -(torch.arange(0, WIDTH, 2) / WIDTH)
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(x) + self.positions))


def cnn() -> nn.Module:
    def layer(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]

    head = nn.Flatten(), nn.Linear(8 * 4 * 4, 8, bias=False), nn.BatchNorm1d(8, momentum=0.3), nn.Linear(8, 5)
    return nn.Sequential(*layer(3), *layer(8), nn.MaxPool2d(2), *head)


def words() -> tuple[Tensor, Tensor]:
    x = torch.randint(WORDS, (ROWS, LENGTH))
    return x, (x + 1) % WORDS


def images() -> tuple[Tensor, Tensor]:
    labels = torch.randint(5, (ROWS,))
    return torch.randn(ROWS, 3, 8, 8) + labels.view(-1, 1, 1, 1), labels


OLDER, NEWER = {"dynamo": False}, {"dynamo": True, "verbose": False}
IN_TRAINING = OLDER | {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
CASES = {
    "decoder, older exporter": (Decoder, words, OLDER),
    "decoder, newer exporter": (Decoder, words, NEWER),
    "encoder, older exporter": (Encoder, words, OLDER),
    "encoder, newer exporter": (Encoder, words, NEWER),
    "CNN, older exporter": (cnn, images, IN_TRAINING),
}


def export(net: nn.Module, x: Tensor, path: Path, options: dict[str, Any]) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net.eval(), (x,), path, input_names=["x"], **options)
    net.train()


def compare(name: str, net: nn.Module, draw: Callable[[], tuple[Tensor, Tensor]], path: Path) -> bool:
    optimizer, errors, tuned = torch.optim.AdamW(net.parameters()), [], path.with_name("tuned.onnx")
    with stolon.Trainer(path) as trainer:
        for x, target in (draw() for _ in range(STEPS)):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(net(x).flatten(0, -2), target.flatten())
            loss.backward()
            optimizer.step()
            errors.append(abs(trainer.step({"x": x.numpy(), "target": target.numpy()}) / loss.item() - 1))
        trainer.export(tuned)
        trained = sum(weight.size for weight in trainer.weights().values())
    x, _ = draw()
    expected = net.eval()(x).detach().numpy()
    (actual,) = onnxruntime.InferenceSession(tuned).run(None, {"x": x.numpy()})
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    count = sum(parameter.numel() for parameter in net.parameters())
    figures = f"{trained} of {count} numbers trained, losses within {max(errors):.1e}, export {error:.1e}"
    return check(trained == count and max(*errors, error) < MOST_ERROR, f"{name}: {figures}")


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    passed = []
    for name, (make, draw, options) in CASES.items():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            export(net := make(), draw()[0], path := Path(folder, "fresh.onnx"), options)
            passed.append(compare(name, net, draw, path))
    return exit_status(passed)
