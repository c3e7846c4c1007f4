"""Detectors with their post-processing, and greedy decoders, as PyTorch's TorchScript exporter writes them.

The weights are random, so that nothing is downloaded. They are tuned until the data decides what happens:
some boxes survive, and a decoder stops before its limit.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models.irregular_cases import picture, source_sentence

WORDS, WIDTH, LONGEST, LEAST_TURNS = 1000, 256, 256, 60


class Decoder(nn.Module):  # type: ignore[misc]
    """A recurrent decoder with attention, whose output grows by `torch.cat`."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.encode, self.query = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gates, self.logits = nn.Linear(3 * WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WORDS)
        self.end = -1

    def step(self, memory: Tensor, state: Tensor, token: Tensor, turn: int) -> tuple[Tensor, Tensor]:
        context = torch.softmax(self.query(state) @ memory.t(), -1) @ memory
        gates = self.gates(torch.cat([self.words(token) + self.positions.weight[turn], context, state], 1))
        keep, candidate = gates.chunk(2, 1)
        state = torch.sigmoid(keep) * state + torch.sigmoid(-keep) * torch.tanh(candidate)
        return state, self.logits(state).argmax(1)

    def forward(self, source: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
        memory = torch.tanh(self.encode(self.words(source)))
        state, token, turn = memory.mean(0, keepdim=True), torch.ones(1, dtype=torch.long), 0
        tokens, states = token, state
        while turn < int(most) and bool(token[0] != self.end):
            state, token = self.step(memory, state, token, turn)
            tokens, states = torch.cat([tokens, token]), torch.cat([states, state])
            turn += 1
        return tokens, states


class ListDecoder(Decoder):
    """The same, but it appends to lists, which ONNX calls sequences."""

    def forward(self, source: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
        memory = torch.tanh(self.encode(self.words(source)))
        state, token, turn = memory.mean(0, keepdim=True), torch.ones(1, dtype=torch.long), 0
        tokens, states = [token], [state]
        while turn < int(most) and bool(token[0] != self.end):
            state, token = self.step(memory, state, token, turn)
            tokens.append(token)
            states.append(state)
            turn += 1
        return torch.cat(tokens), torch.cat(states)


@torch.no_grad()  # type: ignore[untyped-decorator]
def decoder(kind: type[Decoder], target: Path) -> None:
    torch.manual_seed(0)
    net, example = kind().eval(), tuple(map(torch.from_numpy, source_sentence().values()))
    tokens = net(*example)[0].tolist()
    net.end = next(token for token in tokens if tokens.index(token) >= LEAST_TURNS)
    torch.onnx.export(
        torch.jit.script(net),
        example,
        target,
        dynamo=False,
        opset_version=17,
        input_names=["source", "most"],
        output_names=["tokens", "states"],
        dynamic_axes={"source": {0: "length"}, "tokens": {0: "turns"}, "states": {0: "turns"}},
    )


@torch.no_grad()  # type: ignore[untyped-decorator]
def detector(name: str, classifiers: Callable[[Any], list[Any]], target: Path, **options: object) -> None:
    """Its normalizations are fitted to the picture, and its scores spread, with most on the background."""
    from torchvision.models import get_model

    torch.manual_seed(0)
    net, images = (
        get_model(name, weights=None, weights_backbone=None, **options),
        [torch.from_numpy(picture()["image"])],
    )
    norms = [x for x in net.eval().modules() if isinstance(x, nn.BatchNorm2d)]

    def normalize(norm: Any, inputs: tuple[Tensor]) -> None:
        norm.running_var.fill_(inputs[0].square().mean())
        norm.eps = 1e-5 * float(norm.running_var[0])

    def spread(layer: Any, _: object, scores: Tensor) -> None:
        layer.weight *= 1.5 / scores.std()
        layer.bias.zero_()[::91] = 6.5  # each anchor's first class is the background

    hooks = [norm.register_forward_pre_hook(normalize) for norm in norms]
    for layer in classifiers(net):
        layer.bias.zero_()
        hooks.append(layer.register_forward_hook(spread))
    net(images)
    for hook in hooks:
        hook.remove()
    names = {"input_names": ["image"], "output_names": list(net(images)[0])}
    axes = {name: {0: "detections"} for name in names["output_names"]}
    torch.onnx.export(net, (images,), target, dynamo=False, opset_version=17, dynamic_axes=axes, **names)


EXPORTS = {
    "scripted-cat": partial(decoder, Decoder),
    "scripted-list": partial(decoder, ListDecoder),
    "ssdlite": partial(
        detector,
        "ssdlite320_mobilenet_v3_large",
        lambda net: [block[-1] for block in net.head.classification_head.module_list],
        score_thresh=0.05,
    ),
    "faster-rcnn": partial(
        detector, "fasterrcnn_mobilenet_v3_large_320_fpn", lambda net: [net.roi_heads.box_predictor.cls_score]
    ),
}
