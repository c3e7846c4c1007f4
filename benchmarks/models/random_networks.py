"""Well-known networks in plain PyTorch, for the zoo's models whose trained weights cannot be fetched.

The mobile networks and the segmenter have the layers of torchvision's models of the same names.
"""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.models.torch_models import Composed

# Each block's kernel size, expanded channels, filters, stride, and whether it squeezes and excites.
MOBILENET_BLOCKS = [
    (3, 16, 16, 1, False),
    (3, 64, 24, 2, False),
    (3, 72, 24, 1, False),
    (5, 72, 40, 2, True),
    *[(5, 120, 40, 1, True)] * 2,
    (3, 240, 80, 2, False),
    (3, 200, 80, 1, False),
    *[(3, 184, 80, 1, False)] * 2,
    (3, 480, 112, 1, True),
    (3, 672, 112, 1, True),
    (5, 672, 160, 2, True),
    *[(5, 960, 160, 1, True)] * 2,
]
# Each stage's kernel size, expansion, filters, stride and number of blocks.
EFFICIENTNET_STAGES = [
    (3, 1, 16, 1, 1),
    (3, 6, 24, 2, 2),
    (5, 6, 40, 2, 2),
    (3, 6, 80, 2, 3),
    (5, 6, 112, 1, 3),
    (5, 6, 192, 2, 4),
    (3, 6, 320, 1, 1),
]


@torch.no_grad()  # type: ignore[untyped-decorator]
def calibrated(net: Any, example: Any) -> Any:
    """Fit the batch normalizations to an input. Else the signal fades, and a wrong layer would not show."""

    def fit(norm: Any, inputs: tuple[Any]) -> None:
        norm.running_var.fill_(inputs[0].square().mean())
        norm.weight.uniform_(0.8, 1.2)
        norm.bias.normal_(std=0.1)

    norms = [x for x in net.eval().modules() if isinstance(x, nn.BatchNorm1d | nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(fit) for norm in norms]
    net(example)
    for hook in hooks:
        hook.remove()
    return net


def mobilenet_v3() -> Any:
    head = [nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)]
    return nn.Sequential(_mobilenet_features(dilated=False), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


def efficientnet_b0() -> Any:
    layers, channels = [_layer(3, 32, 3, nn.SiLU, stride=2)], 32
    for size, expansion, filters, stride, blocks in EFFICIENTNET_STAGES:
        for block in range(blocks):
            wide = expansion * channels
            gate = _squeeze_and_excite(wide, channels // 4, nn.SiLU, nn.Sigmoid)
            layers.append(
                _inverted_residual(channels, wide, filters, size, nn.SiLU, gate, 1 if block else stride)
            )
            channels = filters
    head = [_layer(channels, 1280, 1, nn.SiLU), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *head)


def deeplab_v3() -> Any:
    """On a dilated MobileNetV3."""

    def segment(m: Any, pixels: Any) -> Any:
        x = m.features(pixels)
        whole = functional.interpolate(m.whole(x), x.shape[2:], mode="bilinear")
        classes = m.head(torch.cat([*(branch(x) for branch in m.branches), whole], 1))
        return functional.interpolate(classes, pixels.shape[2:], mode="bilinear")

    atrous = [_layer(960, 256, 3, dilation=rate) for rate in (12, 24, 36)]
    return Composed(
        segment,
        features=_mobilenet_features(dilated=True),
        branches=nn.ModuleList([_layer(960, 256, 1), *atrous]),
        whole=nn.Sequential(nn.AdaptiveAvgPool2d(1), _layer(960, 256, 1)),
        head=nn.Sequential(_layer(5 * 256, 256, 1), _layer(256, 256, 3), nn.Conv2d(256, 21, 1)),
    )


def unet() -> Any:
    def segment(m: Any, x: Any) -> Any:
        skipped = []
        for block in m.down:
            skipped.append(block(x))
            x = functional.max_pool2d(skipped[-1], 2)
        x = m.bottom(x)
        for enlarge, block in zip(m.enlarge, m.up, strict=True):
            x = block(torch.cat([enlarge(x), skipped.pop()], 1))
        return m.classes(x)

    def twice(channels: int, filters: int) -> Any:
        return nn.Sequential(_layer(channels, filters, 3), _layer(filters, filters, 3))

    widths = [32, 64, 128, 256]
    return Composed(
        segment,
        down=nn.ModuleList(map(twice, [3, *widths], widths)),
        bottom=twice(256, 512),
        enlarge=nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[::-1]),
        up=nn.ModuleList(twice(2 * width, width) for width in widths[::-1]),
        classes=nn.Conv2d(32, 2, 1),
    )


def lstm_tagger() -> Any:
    return Composed(
        lambda m, ids: m.tags(m.lstm(m.words(ids))[0]),
        words=nn.Embedding(20000, 300),
        lstm=nn.LSTM(300, 256, num_layers=2, bidirectional=True, batch_first=True),
        tags=nn.Linear(512, 17),
    )


def gru_speech() -> Any:
    """A small Deep Speech 2: two convolutions over a spectrogram of 161 bands, and three recurrent layers."""

    def transcribe(m: Any, spectrogram: Any) -> Any:
        frames = m.front(spectrogram).flatten(1, 2).transpose(1, 2)
        return m.letters(m.gru(frames)[0])

    clipped = partial(nn.Hardtanh, 0, 20)
    return Composed(
        transcribe,
        front=nn.Sequential(
            *(nn.Conv2d(1, 32, (41, 11), (2, 2), (20, 5)), nn.BatchNorm2d(32), clipped()),
            *(nn.Conv2d(32, 32, (21, 11), (2, 1), (10, 5)), nn.BatchNorm2d(32), clipped()),
        ),
        gru=nn.GRU(32 * 41, 512, num_layers=3, batch_first=True),
        letters=nn.Linear(512, 29),
    )


def _mobilenet_features(dilated: bool) -> Any:
    """If dilated, the last stage spreads its kernels instead of halving the image."""
    layers, channels = [_layer(3, 16, 3, nn.Hardswish, stride=2)], 16
    for size, wide, filters, stride, excites in MOBILENET_BLOCKS:
        narrow = -(-wide // 32) * 8
        gate = _squeeze_and_excite(wide, narrow, nn.ReLU, nn.Hardsigmoid) if excites else nn.Identity()
        activation = nn.Hardswish if filters >= 80 else nn.ReLU
        steps = (1, 2) if dilated and filters == 160 else (stride, 1)
        layers.append(_inverted_residual(channels, wide, filters, size, activation, gate, *steps))
        channels = filters
    return nn.Sequential(*layers, _layer(channels, 960, 1, nn.Hardswish))


def _inverted_residual(
    channels: int,
    wide: int,
    filters: int,
    size: int,
    activation: Any,
    gate: Any,
    stride: int,
    dilation: int = 1,
) -> Any:
    body = nn.Sequential(
        _layer(channels, wide, 1, activation) if wide > channels else nn.Identity(),
        _layer(wide, wide, size, activation, stride=stride, dilation=dilation, groups=wide),
        gate,
        _layer(wide, filters, 1, nn.Identity),
    )
    return Composed(lambda m, x: x + m.body(x), body=body) if (channels, stride) == (filters, 1) else body


def _squeeze_and_excite(channels: int, narrow: int, activation: Any, gate: Any) -> Any:
    squeeze, excite = nn.Conv2d(channels, narrow, 1), nn.Conv2d(narrow, channels, 1)
    scale = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, activation(), excite, gate())
    return Composed(lambda m, x: m.scale(x) * x, scale=scale)


def _layer(
    channels: int, filters: int, size: int, activation: Any = nn.ReLU, dilation: int = 1, **options: int
) -> Any:
    padding = size // 2 * dilation
    convolution = nn.Conv2d(
        channels, filters, size, padding=padding, dilation=dilation, bias=False, **options
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), activation())
