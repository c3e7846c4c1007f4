"""Export one of the zoo's PyTorch models: `python export.py FOLDER/resnet50.onnx`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    DynamicCache,
    T5EncoderModel,
    WhisperModel,
)


def export(
    net: Any, forward: Callable[..., Any], example: tuple[Any, ...], target: Path, **options: Any
) -> None:
    class Wrapper(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, *inputs: Any) -> Any:
            return forward(self.net, *inputs)

    if "dynamic_shapes" in options:
        options["dynamic_shapes"] = (options["dynamic_shapes"],)  # `*inputs` counts as one argument
    torch.onnx.export(Wrapper().eval(), example, target, dynamo=True, verbose=False, **options)


def resnet50(target: Path) -> None:
    export(
        AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        lambda net, pixels: net(pixels).logits,
        (torch.randn(2, 3, 224, 224),),
        target,
        dynamic_shapes=({0: "batch"},),
        input_names=["pixel_values"],
        output_names=["logits"],
    )


def whisper_encoder(target: Path) -> None:
    export(
        WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
        lambda net, features: net(features).last_hidden_state,
        (torch.randn(1, 80, 3000),),
        target,
        input_names=["input_features"],
        output_names=["hidden"],
    )


def t5_encoder(target: Path) -> None:
    export(
        T5EncoderModel.from_pretrained("google-t5/t5-small", attn_implementation="eager"),
        lambda net, ids, mask: net(input_ids=ids, attention_mask=mask).last_hidden_state,
        (torch.ones(2, 8, dtype=torch.long), torch.ones(2, 8, dtype=torch.long)),
        target,
        dynamic_shapes=({0: "batch", 1: "sequence"},) * 2,
        input_names=["input_ids", "attention_mask"],
        output_names=["hidden"],
    )


def smollm2(target: Path) -> None:
    def step(net: Any, ids: Any, mask: Any, past: list[Any]) -> tuple[Any, ...]:
        cache = DynamicCache(config=net.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        out = net(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
        return out.logits, *(
            each for layer in out.past_key_values.layers for each in (layer.keys, layer.values)
        )

    net = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    slots = [f"{layer}.{kind}" for layer in range(net.config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.randn(1, 3, 5, 64) for _ in slots]
    export(
        net,
        step,
        (torch.ones(1, 3, dtype=torch.long), torch.ones(1, 8, dtype=torch.long), past),
        target,
        dynamic_shapes=({1: "sequence"}, {1: "total"}, [{2: "past"}] * len(past)),
        input_names=["input_ids", "attention_mask", *(f"past_key_values.{slot}" for slot in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
    )


EXPORTS = {
    "resnet50": resnet50,
    "whisper-encoder": whisper_encoder,
    "t5-encoder": t5_encoder,
    "smollm2": smollm2,
}

if __name__ == "__main__":
    path = Path(sys.argv[1])
    EXPORTS[path.stem](path)
