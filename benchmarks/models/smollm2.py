"""SmolLM2 as people ship it: from GenAI's builder, from Optimum, and for llama.cpp."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models.zoo import built

SIZES = ("135M", "360M")
# Optimum needs a Transformers older than 5, so these shadow the environment's own while it exports.
OPTIMUM_REQUIREMENTS = (
    *("optimum==2.3.1", "optimum-onnx==0.1.0", "transformers==4.57.6", "tokenizers==0.22.2"),
    *("huggingface-hub==0.36.2", "requests", "urllib3", "charset-normalizer", "certifi", "idna"),
)


def repository(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def genai_folder(size: str, precision: str = "int4") -> Path:
    return built(f"smollm2-{size}-{precision}", partial(_by_genai, repository(size), precision))


def optimum_folder(size: str) -> Path:
    return built(f"smollm2-{size}-optimum", partial(_by_optimum, repository(size)))


def gguf_file(size: str) -> Path:
    """Every matrix is in Q4_0, which has the blocks of 32 of GenAI's file."""
    return built(f"smollm2-{size}-q4_0.gguf", partial(_by_llama_cpp, repository(size)))


def _run_module(*arguments: str | Path, **environment: str) -> None:
    command = [sys.executable, "-m", *arguments]
    subprocess.run(command, env={**os.environ, **environment}, check=True, stdout=sys.stderr)


def _by_genai(source: str, precision: str, target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        options = ["-p", precision, "-e", "cpu", "-c", scratch, "--extra_options", "hf_token=false"]
        _run_module("onnxruntime_genai.models.builder", "-m", source, "-o", target, *options)


def _by_optimum(source: str, target: Path) -> None:
    with tempfile.TemporaryDirectory() as packages:
        _run_module("pip", "install", "--quiet", "--no-deps", "--target", packages, *OPTIMUM_REQUIREMENTS)
        options = ["--model", source, "--task", "text-generation-with-past"]
        _run_module("optimum.exporters.onnx", *options, target, PYTHONPATH=packages)


def _by_llama_cpp(source: str, target: Path) -> None:
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True
    with tempfile.TemporaryDirectory() as scratch:
        _write_float16_gguf(source, halves := Path(scratch, "float16.gguf"))
        if llama_cpp.llama_model_quantize(bytes(halves), bytes(target), settings):
            raise RuntimeError(f"llama.cpp could not quantise {source}")


def _write_float16_gguf(source: str, target: Path) -> None:
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config, tokenizer = (
        json.loads(Path(hf_hub_download(source, name)).read_bytes())
        for name in ("config.json", "tokenizer.json")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    file = gguf.GGUFWriter(target, "llama")
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(heads["q_proj"])
    file.add_head_count_kv(heads["k_proj"])
    file.add_rope_freq_base(config["rope_theta"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    types = {token["id"]: gguf.TokenType.CONTROL for token in tokenizer["added_tokens"]}
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(vocabulary, key=vocabulary.get))
    file.add_token_types([int(types.get(token, gguf.TokenType.NORMAL)) for token in range(len(vocabulary))])
    file.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    file.add_bos_token_id(config["bos_token_id"])
    file.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(source, "model.safetensors")).items():
        array = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and the checkpoint halves
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        stored = array.astype(np.float16) if array.ndim == 2 else array
        file.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
