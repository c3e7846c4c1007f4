"""Language models as their exporters write them, each with Transformers' greedy tokens in expected.json."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from runpy import run_module
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks.models.export import export
from benchmarks.models.zoo import model_path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_LENGTHS, NEW_TOKENS, VOCABULARY = (1, 7, 150, 300), 24, 512
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, **SIZES}
GROUPED = {"intermediate_size": 128, "num_key_value_heads": 2}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": GROUPED,
    "gpt2": {},
    "qwen2": GROUPED,
    "gemma": {**GROUPED, "head_dim": 32, "tie_word_embeddings": False},  # tied, it would repeat one token
    "gemma2": {**GROUPED, "head_dim": 32, "tie_word_embeddings": False, "sliding_window": 16},
    "phi3": {**GROUPED, "original_max_position_embeddings": 512},
    "mistral": {**GROUPED, "sliding_window": 16},
}


def by_pytorch(source: Path, target: Path) -> None:
    def step(net: Any, ids: Any, mask: Any, past: list[Any]) -> tuple[Any, ...]:
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = net(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    net = AutoModelForCausalLM.from_pretrained(source)
    layers = net(torch.ones(1, 5, dtype=torch.long)).past_key_values.layers
    past = [each.detach().clone() for layer in layers for each in (layer.keys, layer.values)]
    slots = [f"{layer}.{kind}" for layer in range(len(layers)) for kind in ("key", "value")]
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    export(
        net,
        step,
        (torch.ones(1, 3, dtype=torch.long), torch.ones(1, 8, dtype=torch.long), past),
        target / "model.onnx",
        dynamic_shapes=({1: "sequence"}, {1: "total"}, [{2: "past"}] * len(past)),
        input_names=["input_ids", "attention_mask", *(f"past_key_values.{slot}" for slot in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
    )


def by_genai(source: Path, target: Path) -> None:
    arguments = ["-i", source, "-o", target, "-p", "fp32", "-e", "cpu", "-c", source / "scratch"]
    with patch("sys.argv", ["builder", *map(str, arguments), "--extra_options", "hf_token=false"]):
        run_module("onnxruntime_genai.models.builder", run_name="__main__")


def by_optimum(source: Path, target: Path) -> None:
    from optimum.exporters.onnx import main_export  # which needs a Transformers older than 5

    main_export(str(source), target, task="text-generation-with-past", do_validation=False)


EXPORTERS = {"pytorch": by_pytorch, "genai": by_genai, "optimum": by_optimum}


def greedy_tokens(net: Any, prompt: list[int]) -> list[int]:
    ids = torch.tensor([prompt])
    whole = net.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=NEW_TOKENS)
    return list(whole[0, len(prompt) :].tolist())


def write_tiny(folder: Path, exporter: str, architecture: str) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        architecture, initializer_range=0.2, **COMMON, **ARCHITECTURES[architecture]
    )
    net = AutoModelForCausalLM.from_config(config).eval()
    prompts = [torch.randint(3, VOCABULARY, (length,)).tolist() for length in PROMPT_LENGTHS]
    with tempfile.TemporaryDirectory() as source:
        net.save_pretrained(source)
        AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(source)
        EXPORTERS[exporter](Path(source), folder)
    (folder / "expected.json").write_text(json.dumps([[x, greedy_tokens(net, x)] for x in prompts]))


def write_smollm2(folder: Path) -> None:
    """The zoo's export. Its prompts are text and chats, so the tokenizer and the template are checked too."""
    net = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    for part in (tokenizer, net.config, net.generation_config):
        part.save_pretrained(folder)
    model = model_path("smollm2")
    for file in model.parent.glob(f"{model.name}*"):
        (folder / file.name).symlink_to(file)
    notes = " ".join(f"Room {number} holds {number * 7} books." for number in range(1, 25))
    cases: list[Any] = [[text, tokenizer(text).input_ids] for text in ("The capital of France is", notes)]
    for question in ("What is 2 + 2?", "Écris « bonjour » en japonais 🙂", f"{notes} What does room 3 hold?"):
        chat = [{"role": "user", "content": question}]
        cases.append([chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
    (folder / "expected.json").write_text(json.dumps([[x, greedy_tokens(net, ids)] for x, ids in cases]))


def folders_of(kind: str, home: Path) -> Iterator[Path]:
    """Tiny random models from an exporter, or the real SmolLM2. Each is written on first use."""
    writers: dict[str, Callable[[Path], None]] = {
        f"{kind}-{name}": partial(write_tiny, exporter=kind, architecture=name)
        for name in ARCHITECTURES
        if kind != "genai" or name not in ("gpt2", "mistral")  # it lacks one, and drops the other's window
    }
    for name, write in (writers if kind in EXPORTERS else {kind: write_smollm2}).items():
        if not (home / name / "expected.json").exists():
            shutil.rmtree(home / name, ignore_errors=True)  # what an interrupted export left
            write(home / name)
        yield home / name
