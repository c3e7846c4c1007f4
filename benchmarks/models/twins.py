"""The models that training is measured on, as PyTorch has them. Each twin takes feeds and gives logits."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from torch.nn.utils.fusion import fuse_conv_bn_eval

import stolon
from benchmarks.models.smollm2 import repository
from stolon.core.dtypes import Array

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

LORA = stolon.LoRA(["*_proj*"], rank=8, alpha=16)
MLP = """
<ir_version: 10, opset_import: ["" : 21]>
mlp (float[batch, 784] input) => (float[batch, 10] logits) {
    hidden = Gemm <transB = 1> (input, "0.weight", "0.bias")
    active = Relu(hidden)
    logits = Gemm <transB = 1> (active, "2.weight", "2.bias")
}
"""


@dataclass(frozen=True)
class Twin:
    net: Any  # in evaluation mode, so that dropout is off
    forward: Callable[..., Any]

    def loss(self, batch: Mapping[str, Array]) -> Any:
        """The cross-entropy, with classes on the last axis."""
        dtype = next(self.net.parameters()).dtype
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        target = tensors.pop("target")
        logits = self.forward(
            **{name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}
        )
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2), target.flatten())


def mlp() -> Twin:
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    return Twin(net, net)


def mlp_in_onnx() -> onnx.ModelProto:
    model = onnx.parser.parse_model(MLP)
    for name, parameter in mlp().net.named_parameters():
        model.graph.initializer.append(onnx.numpy_helper.from_array(parameter.detach().numpy(), name))
    return model


def mlp_batch(random: np.random.Generator) -> dict[str, Array]:
    return {"input": random.standard_normal((64, 784), np.float32), "target": random.integers(0, 10, 64)}


def minilm() -> Twin:
    """Each token's 384 features serve as its logits."""
    from transformers import BertModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    net = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).eval()
    return Twin(net, lambda **inputs: net(**inputs).last_hidden_state)


def smollm2_with_lora(adapters: Mapping[str, Array] | None = None) -> Twin:
    """PEFT's, with `adapters` in place of its own random start."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    net = AutoModelForCausalLM.from_pretrained(
        repository("135M"), dtype=torch.float32, use_cache=False
    ).eval()
    inject_adapter_in_model(LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules=".*_proj"), net)
    for name, parameter in net.named_parameters():
        if adapters and parameter.requires_grad:
            parameter.data.copy_(torch.from_numpy(adapters[name.replace(".default", "")]))
    return Twin(net, lambda **inputs: net(**inputs).logits)


def resnet50() -> Twin:
    """With each BatchNorm folded into its convolution, as the exporter does."""
    from transformers import ResNetForImageClassification, logging

    logging.disable_progress_bar()
    net = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    for layer in [each for each in net.modules() if hasattr(each, "normalization")]:
        layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
        layer.normalization = torch.nn.Identity()
    return Twin(net.requires_grad_(), lambda **inputs: net(**inputs).logits)
