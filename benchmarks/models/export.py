"""Export one of the zoo's PyTorch models: `python -m benchmarks.models.export FOLDER/resnet50.onnx`."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForCTC,
    AutoModelForImageClassification,
    DynamicCache,
    T5EncoderModel,
    WhisperModel,
)

from benchmarks.models import random_networks

BATCH = {0: "batch"}
SEQUENCES = {0: "batch", 1: "sequence"}
IMAGES = {0: "batch", 2: "height", 3: "width"}


def export(
    net: Any,
    forward: Callable[..., Any],
    example: tuple[Any, ...],
    target: Path,
    dynamo: bool = True,
    **options: Any,
) -> None:
    """`dynamic_shapes` names the inputs' free axes, for either of PyTorch's exporters."""

    class Wrapper(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, *inputs: Any) -> Any:
            return forward(self.net, *inputs)

    free = options.pop("dynamic_shapes", None)
    if not dynamo:
        options |= {"opset_version": 17, "dynamic_axes": dict(zip(options["input_names"], free, strict=True))}
    elif free:
        options["dynamic_shapes"] = (free,)  # `*inputs` counts as one argument
    torch.onnx.export(Wrapper().eval(), example, target, dynamo=dynamo, verbose=False, **options)


def classifier(net: Any, target: Path, dynamo: bool = True) -> None:
    export(
        net,
        lambda net, pixels: net(pixels).logits,
        (torch.randn(2, 3, 224, 224),),
        target,
        dynamo,
        dynamic_shapes=(BATCH,),
        input_names=["pixel_values"],
        output_names=["logits"],
    )


def trained_classifier(repository: str, target: Path, dynamo: bool) -> None:
    classifier(AutoModelForImageClassification.from_pretrained(repository), target, dynamo)


def convnext_tiny(target: Path) -> None:
    """With random weights. The layer scales are as after training: the default of 1e-6 hides the blocks."""
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    classifier(transformers.ConvNextForImageClassification(config), target)


def random_network(
    build: Callable[[], Any], example: Callable[[], Any], free: Mapping[int, str], target: Path, dynamo: bool
) -> None:
    x = example()
    export(
        random_networks.calibrated(build(), x),
        lambda net, x: net(x),
        (x,),
        target,
        dynamo,
        dynamic_shapes=(free,),
        input_names=["x"],
        output_names=["y"],
    )


def dinov2_small(target: Path) -> None:
    export(
        AutoModel.from_pretrained("facebook/dinov2-small"),
        lambda net, pixels: net(pixels).last_hidden_state,
        (torch.randn(2, 3, 224, 224),),
        target,
        dynamic_shapes=(BATCH,),
        input_names=["pixel_values"],
        output_names=["hidden"],
    )


def detr(target: Path) -> None:
    """Transformers' own ResNet takes the weights of the checkpoint's backbone, which would need timm."""
    repository = "facebook/detr-resnet-50"
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    stem = "model.embedder.embedder"
    names = {r"model\.conv1": f"{stem}.convolution", r"model\.bn1": f"{stem}.normalization"}
    for stage in range(4):
        old, new = rf"model\.layer{stage + 1}\.(\d)\.", rf"model.encoder.stages.{stage}.layers.\1."
        for index, (short, kind) in enumerate([("conv", "convolution"), ("bn", "normalization")]):
            names[rf"{old}downsample\.{index}"] = f"{new}shortcut.{kind}"
            names |= {f"{old}{short}{layer + 1}": f"{new}layer.{layer}.{kind}" for layer in range(3)}
    net, loading = transformers.DetrForObjectDetection.from_pretrained(
        repository, config=config, key_mapping=names, output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    export(
        net,
        lambda net, pixels: net(pixels)[:2],
        (torch.randn(2, 3, 96, 128),),
        target,
        dynamo=False,
        dynamic_shapes=(IMAGES,),
        input_names=["pixel_values"],
        output_names=["logits", "boxes"],
    )


def wav2vec2(target: Path) -> None:
    export(
        AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"),
        lambda net, samples: net(samples).logits,
        (torch.randn(2, 8000),),
        target,
        dynamo=False,
        dynamic_shapes=(SEQUENCES,),
        input_names=["input_values"],
        output_names=["logits"],
    )


def text_encoder(net: Any, target: Path, dynamo: bool) -> None:
    export(
        net,
        lambda net, ids, mask: net(input_ids=ids, attention_mask=mask).last_hidden_state,
        (torch.ones(2, 8, dtype=torch.long), torch.ones(2, 8, dtype=torch.long)),
        target,
        dynamo,
        dynamic_shapes=(SEQUENCES, SEQUENCES),
        input_names=["input_ids", "attention_mask"],
        output_names=["hidden"],
    )


def t5_encoder(target: Path) -> None:
    net = T5EncoderModel.from_pretrained("google-t5/t5-small", attn_implementation="eager")
    text_encoder(net, target, dynamo=True)


def mpnet(target: Path) -> None:
    text_encoder(AutoModel.from_pretrained("sentence-transformers/all-mpnet-base-v2"), target, dynamo=False)


def whisper_encoder(target: Path) -> None:
    export(
        WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
        lambda net, features: net(features).last_hidden_state,
        (torch.randn(1, 80, 3000),),
        target,
        input_names=["input_features"],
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


def pictures() -> Any:
    return torch.randn(2, 3, 224, 224)


def words() -> Any:
    return torch.randint(20000, (1, 16))


def spectrogram() -> Any:
    return torch.randn(1, 1, 161, 100)


EXPORTS: dict[str, Callable[[Path], None]] = {
    "resnet50": partial(trained_classifier, "microsoft/resnet-50", dynamo=True),
    "whisper-encoder": whisper_encoder,
    "t5-encoder": t5_encoder,
    "smollm2": smollm2,
    "mpnet": mpnet,
    "dinov2-small": dinov2_small,
    "wav2vec2": wav2vec2,
    "swin-tiny": partial(trained_classifier, "microsoft/swin-tiny-patch4-window7-224", dynamo=False),
    "detr": detr,
    "convnext-tiny": convnext_tiny,
    "mobilenet-v3": partial(random_network, random_networks.mobilenet_v3, pictures, BATCH, dynamo=True),
    "efficientnet-b0": partial(random_network, random_networks.efficientnet_b0, pictures, BATCH, dynamo=True),
    "unet": partial(random_network, random_networks.unet, pictures, IMAGES, dynamo=False),
    "deeplab-v3": partial(random_network, random_networks.deeplab_v3, pictures, IMAGES, dynamo=True),
    "lstm-tagger": partial(random_network, random_networks.lstm_tagger, words, SEQUENCES, dynamo=False),
    "gru-speech": partial(
        random_network, random_networks.gru_speech, spectrogram, {0: "batch", 3: "frames"}, dynamo=False
    ),
}

if __name__ == "__main__":
    path = Path(sys.argv[1])
    torch.manual_seed(0)
    EXPORTS[path.stem](path)
