"""The folders that people have, and those that cannot generate."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants

import stolon
from stolon.core.ports import Port
from stolon.generate.folder import ModelFolder
from stolon.generate.ports import DecoderPorts
from stolon.generate.tokenizer import Tokenizer
from tests.helpers.language_models import (
    END,
    TEMPLATE,
    TURN,
    VOCABULARY,
    byte_tokenizer,
    decoder_text,
    greedy_tokens,
    save_decoder,
)

CHAT = [{"role": "user", "content": "<é>"}]
CHAT_TOKENS = [TURN, *"user\n<é>".encode(), END, 10, TURN, *b"assistant\n"]
TOKENS = greedy_tokens("abc", 6)


def write(folder, files):
    for name, content in files.items():
        if content is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def generate(folder, prompt="abc", file=None, **settings):
    with stolon.LanguageModel(folder, file=file) as lm:
        return lm.generate(prompt, **{"max_new_tokens": 6} | settings)


@pytest.mark.parametrize("pageable", [True, False])
def test_a_merged_decoder_with_a_cache_of_halves(folder, pageable):
    (folder / "model.onnx").unlink()
    (folder / "onnx").mkdir()
    (folder / "onnx/decoder_model.onnx").touch()
    save_decoder(folder / "onnx/decoder_model_merged.onnx", decoder_text("float16", True, pageable))
    prompt = "abc" * 50  # which must not be cut, since the branch for a cache has no mask
    with stolon.LanguageModel(folder, memory_limit=1) as lm, pytest.raises(stolon.MemoryLimitError) as caught:
        lm.submit(prompt, max_new_tokens=6)
    for limit in (None, caught.value.needed_bytes):
        with stolon.LanguageModel(folder, memory_limit=limit) as lm:
            assert lm._decoder.is_batched == pageable
            assert lm.generate(prompt, max_new_tokens=6).tokens == greedy_tokens(prompt, 6, np.float16)


def test_file_chooses_among_several(folder):
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model_q4.onnx")
    (folder / "onnx/model_fp16.onnx").touch()
    with pytest.raises(stolon.ModelError, match=r"`file`: onnx/model_fp16\.onnx, onnx/model_q4\.onnx"):
        generate(folder)
    with pytest.raises(stolon.ModelError, match=r"has no file q8\.onnx; its models are onnx/"):
        generate(folder, file="q8.onnx")
    assert [generate(folder, file=x).tokens for x in ("model_q4.onnx", "onnx/model_q4.onnx")] == [TOKENS] * 2


def test_a_folder_in_the_hubs_cache_opens_offline(folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--owner--repo", "c" * 40
    shutil.copytree(folder, repository / f"snapshots/{commit}/cpu/int4")
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with stolon.LanguageModel("hf://owner/repo@v1/cpu/int4/") as lm:
        assert (lm.name, lm.generate("abc", max_new_tokens=6).tokens) == ("repo", TOKENS)
    with pytest.raises(stolon.ModelError, match="cannot download the files from owner/other"):
        stolon.LanguageModel("hf://owner/other")


def test_files_from_windows_give_the_clean_result(folder):
    write(folder, {"chat_template.jinja": TEMPLATE, "tokenizer_config.json": {"eos_token": "<|end|>"}})
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert generate(folder, CHAT).tokens == greedy_tokens(CHAT_TOKENS, 6)


@pytest.mark.parametrize(
    "files",
    [
        {"generation_config.json": {"eos_token_id": TOKENS[3]}},
        {
            "generation_config.json": {"eos_token_id": [END, TOKENS[3]]},
            "config.json": {"eos_token_id": TOKENS[0]},
        },
        {"generation_config.json": {"eos_token_id": None}, "config.json": {"eos_token_id": TOKENS[3]}},
        {"generation_config.json": None, "config.json": {"text_config": {"eos_token_id": [TOKENS[3]]}}},
        {"generation_config.json": None, "genai_config.json": {"model": {"eos_token_id": [TOKENS[3]]}}},
        {"generation_config.json": None, "tokenizer_config.json": {"eos_token": {"content": chr(TOKENS[3])}}},
    ],
)
def test_each_spelling_of_the_end_token(folder, files):
    write(folder, files)
    end = TOKENS.index(TOKENS[3])
    assert generate(folder) == stolon.Reply(bytes(TOKENS[:end]).decode(), TOKENS[: end + 1], "stop", 3)
    assert TOKENS[3] not in generate(folder, min_new_tokens=6).tokens


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": TEMPLATE, "tokenizer_config.json": {"chat_template": "stale"}},
        {"chat_template.json": {"chat_template": TEMPLATE}, "tokenizer_config.json": None},
        {
            "tokenizer_config.json": {
                "chat_template": [
                    {"name": "tool_use", "template": "other"},
                    {"name": "default", "template": TEMPLATE},
                ]
            }
        },
        {"chat_template.jinja": "{% generation %}" + TEMPLATE + "{% endgeneration %}"},
    ],
)
def test_each_place_of_the_template(folder, files):
    write(folder, files | {"special_tokens_map.json": {"eos_token": {"content": "<|end|>"}}})
    assert Tokenizer(ModelFolder(folder, None)).encode(CHAT, VOCABULARY) == CHAT_TOKENS


@pytest.mark.parametrize(
    ("template", "error", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", stolon.ModelError, "sandbox"),
        ("{{ messages.clear() }}", stolon.ModelError, "sandbox"),
        ("{% if %}", stolon.ModelError, "line 1"),
        ("{{ raise_exception('roles must alternate') }}", stolon.InputError, "roles must alternate"),
        (None, stolon.InputError, "no chat template"),
    ],
)
def test_a_template_that_fails_leaves_plain_text_working(folder, template, error, cause):
    write(folder, {"tokenizer_config.json": {"chat_template": template}})
    tokenizer = Tokenizer(ModelFolder(folder, None))
    with pytest.raises(error, match=cause):
        tokenizer.encode(CHAT, VOCABULARY)
    assert tokenizer.encode("{{ 1 }}", VOCABULARY) == list(b"{{ 1 }}")


def test_the_tokenizers_own_truncation_and_padding_are_ignored(folder):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": END,
        "pad_type_id": 0,
        "pad_token": "<|end|>",
    }
    write(folder, {"tokenizer.json": byte_tokenizer() | {"truncation": truncation, "padding": padding}})
    assert Tokenizer(ModelFolder(folder, None)).encode("abc", VOCABULARY) == list(b"abc")


def test_the_folders_settings_are_the_defaults(folder):
    settings = {"temperature": 3.0, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.5, "max_new_tokens": 7}
    sampled = generate(folder, seed=0, **settings).tokens
    write(folder, {"genai_config.json": {"search": settings | {"do_sample": True}}})
    assert generate(folder, seed=0, max_new_tokens=None).tokens == sampled
    write(folder, {"generation_config.json": {"do_sample": False, "repetition_penalty": 1}})
    assert generate(folder).tokens == TOKENS != sampled[:6]


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"n_positions": 77}, 77),
        (
            {
                "max_position_embeddings": 99,
                "original_max_position_embeddings": 33,
                "rope_scaling": {"long_factor": [2]},
            },
            33,
        ),
        ({"max_position_embeddings": 99, "rope_scaling": {"original_max_position_embeddings": 33}}, 99),
        ({}, 2048),
    ],
)
def test_the_context_length(folder, config, length):
    write(folder, {"config.json": config})
    assert ModelFolder(folder, None).context_length() == length


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.json": {"is_encoder_decoder": True}}, "encoder-decoder"),
        ({"genai_config.json": {"model": {"encoder": {}}}}, "encoder-decoder"),
        ({"model.onnx": None}, r"no \.onnx file"),
        ({"tokenizer.json": None}, r"no tokenizer\.json"),
        ({"tokenizer.json": {}}, "not a tokenizer"),
        ({"config.json": '{"a": 1,}'}, r"config\.json .* not valid JSON: .*line 1"),
        ({"config.json": []}, "should be a JSON object"),
        ({"config.json": {"n_positions": "many"}}, "n_positions"),
        ({"genai_config.json": {"model": {"decoder": {"filename": 5}}}}, "filename"),
        (
            {"config.json": {"rope_scaling": {"long_factor": [2], "original_max_position_embeddings": "x"}}},
            "original_max_position_embeddings",
        ),
        ({"generation_config.json": {"eos_token_id": [1.5]}}, "eos_token_id"),
        ({"generation_config.json": {"top_p": 7}}, "top_p"),
    ],
)
def test_a_folder_that_cannot_generate_is_refused(folder, files, cause):
    write(folder, files)
    with pytest.raises(stolon.ModelError, match=cause):
        stolon.LanguageModel(folder)


@pytest.mark.parametrize("window", [{"layers": 1}, {"layers": [[1]]}, {"layers": [1], "window_size": "7"}])
def test_a_malformed_sliding_window_is_refused(folder, window):
    write(folder, {"genai_config.json": {"model": {"decoder": {"sliding_window": window}}}})
    with pytest.raises(stolon.ModelError, match="sliding_window"):
        ModelFolder(folder, None).windows()


def ports_of(folder, inputs, outputs):
    inputs = {"input_ids": ("batch", "n")} | inputs
    ports = [Port(name, np.dtype(np.float16), shape) for name, shape in inputs.items()]
    results = [Port(name, np.dtype(np.float16), ("batch", "n", 9)) for name in outputs]
    return DecoderPorts(ports, results, ModelFolder(folder, None))


def test_the_cache_is_paired_by_name_and_sized_by_the_configuration(folder):
    decoder = {"head_size": 8, "num_key_value_heads": 3, "sliding_window": {"window_size": 7, "layers": [1]}}
    write(
        folder, {"genai_config.json": {"model": {"decoder": decoder}}, "config.json": {"sliding_window": 7}}
    )
    inputs = {
        "past_key_values.0.key": ("batch", 2, "past", "kv_cache_dim"),
        "past_key_values.1.key": ("batch", "heads", "past", 4),
        "past_10": (2, "batch", 5, "past", 6),
    }
    ports = ports_of(folder, inputs, ["present_10", "present.1.key", "logits", "present.0.key"])
    assert [(port.present, port.shape(50)) for port in ports.cache] == [
        ("present.0.key", (1, 2, 50, 8)),
        ("present.1.key", (1, 3, 7, 4)),
        ("present_10", (2, 1, 5, 50, 6)),
    ]


@pytest.mark.parametrize(
    ("inputs", "outputs", "cause"),
    [
        ({}, ["logits"], "no inputs for a key-value cache"),
        ({}, ["hidden"], "no output 'logits', but only 'hidden'"),
        ({"input_ids": (1, 8)}, ["logits"], "fixes the length of input_ids at 8"),
        ({"encoder_hidden_states": ()}, ["logits"], "encoder-decoder"),
        ({"pixel_values": ()}, ["logits"], "takes 'pixel_values', which cannot be fed"),
        ({"past.0": (1, 2, "past", 4)}, ["logits", "present.1"], "output to go with 'past.0'"),
        ({"past.0": (1, 2, "past", "size")}, ["logits", "present.0"], "which axis of 'past.0'"),
    ],
)
def test_ports_that_cannot_be_served_are_named(folder, inputs, outputs, cause):
    with pytest.raises(stolon.ModelError, match=cause):
        ports_of(folder, inputs, outputs)


@pytest.mark.slow
def test_a_prompt_stays_whole_if_the_mask_fits_no_chunk_after_a_cache(folder):
    square = "length = Shape <start = 1> (input_ids) sides = Concat <axis = 0> (length, length)"
    mask = f"{square} wanted = LessOrEqual(key_places, query_places) visible = Expand(wanted, sides)"
    text = decoder_text(pageable=False).replace("visible = LessOrEqual(key_places, query_places)", mask)
    save_decoder(folder / "model.onnx", text)
    assert generate(folder, "abc" * 50).tokens == greedy_tokens("abc" * 50, 6)
