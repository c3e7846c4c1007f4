"""MiniLM-L6 and ResNet-50 in plain PyTorch, with random weights, so that nothing is downloaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

VOCABULARY, POSITIONS, TOKENS = 30522, 512, 128
WIDTH, HEADS, LAYERS = 384, 12, 6


class Composed(nn.Module):  # type: ignore[misc]
    """A function of inputs and of the modules that it uses."""

    def __init__(self, function: Callable[..., Any], **parts: Any) -> None:
        super().__init__()
        self.function = function
        self.parts = nn.ModuleDict(parts)

    def forward(self, *inputs: Any) -> Any:
        return self.function(self.parts, *inputs)


def minilm() -> Any:
    def encode(m: Any, ids: Any, types: Any, mask: Any) -> Any:
        x = m.norm(m.words(ids) + m.types(types) + m.positions.weight[: ids.shape[1]])
        bias = (1 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
        for layer in m.layers:
            x = layer(x, bias)
        return x

    return Composed(
        encode,
        words=nn.Embedding(VOCABULARY, WIDTH),
        types=nn.Embedding(2, WIDTH),
        positions=nn.Embedding(POSITIONS, WIDTH),
        norm=nn.LayerNorm(WIDTH, eps=1e-12),
        layers=nn.ModuleList(_encoder_layer() for _ in range(LAYERS)),
    )


def minilm_inputs(batch: int) -> dict[str, Any]:
    ids = torch.randint(VOCABULARY, (batch, TOKENS))
    mask = torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS, (batch, 1))
    return {"input_ids": ids, "token_type_ids": torch.zeros_like(ids), "attention_mask": mask.long()}


def _encoder_layer() -> Any:
    def layer(m: Any, x: Any, bias: Any) -> Any:
        heads = [each(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for each in (m.query, m.key, m.value)]
        attended = nn.functional.scaled_dot_product_attention(*heads, bias)
        x = m.first_norm(x + m.output(attended.transpose(1, 2).flatten(2)))
        return m.second_norm(x + m.feed_forward(x))

    return Composed(
        layer,
        **{name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value", "output")},
        feed_forward=nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)),
        first_norm=nn.LayerNorm(WIDTH, eps=1e-12),
        second_norm=nn.LayerNorm(WIDTH, eps=1e-12),
    )


def resnet50() -> Any:
    layers, channels = [_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for block in range(blocks):
            layers.append(_bottleneck(channels, width, 1 if block else stride))
            channels = 4 * width
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    return Composed(lambda m, pixels: m.network(pixels), network=network)


def resnet50_inputs(batch: int) -> dict[str, Any]:
    return {"pixels": torch.randn(batch, 3, 224, 224)}


def _bottleneck(channels: int, width: int, stride: int) -> Any:
    return Composed(
        lambda m, x: m.body(x).add_(m.shortcut(x)).relu_(),
        body=nn.Sequential(
            _convolution(channels, width, 1, 1),
            nn.ReLU(inplace=True),
            _convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _convolution(width, 4 * width, 1, 1),
        ),
        shortcut=nn.Identity() if channels == 4 * width else _convolution(channels, 4 * width, 1, stride),
    )


def _convolution(channels: int, filters: int, size: int, stride: int) -> Any:
    convolution = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)
    # With the default, the signal fades in every block, and a wrong block would hardly show in the result.
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    norm = nn.BatchNorm2d(filters)
    nn.init.normal_(norm.bias, std=0.1)
    return nn.Sequential(convolution, norm)
