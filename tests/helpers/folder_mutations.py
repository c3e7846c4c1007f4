"""Damaged copies of a language model's folder, with requests that go to the ends of its tables."""

import json
import re
from functools import cache
from typing import NamedTuple

import onnx

from tests.helpers import mutations
from tests.helpers.language_models import (
    CONTEXT,
    END,
    SPECIAL,
    TEMPLATE,
    VOCABULARY,
    WEIGHTS,
    byte_tokenizer,
    decoder_text,
)
from tests.helpers.models import parse
from tests.helpers.originals import Original, normal

POSITIONS = 70  # that the rotary tables have: a page and a little more
ODD_VALUES = (
    *(None, True, 0, 1, -1, 3, 0.5, VOCABULARY, 2**31, 2**63, 10**400, 1e308, float("nan")),
    *("", "?", "7", "\0", "\ud800", "x" * 5000, [], [[]], [-1, 2**40], ["?"], {}, {"?": 1}),
)
ODD_TAGS = (
    *("{{", "{% endfor %}", "{% break %}", "{{ 1 / 0 }}", "{{ messages[9].role.x }}", "{{ 1 | nothing }}"),
    *("{% include 'x' %}", "{{ ''.__class__.__mro__ }}", "{{ range(10 ** 9) }}", "{{ '\\ud800' }}"),
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{{ " + "(" * 500 + "1" + ")" * 500 + " }}",
    "{% for x in [1] %}" * 30 + "{% endfor %}" * 30,
)
_ROTARY = f"""
    tiny (
        int64[1, n] input_ids, int64[1, total] attention_mask,
        float[1, heads, past, size] "past_key_values.0.key",
        float[1, heads, past, size] "past_key_values.0.value"
    ) => (
        float[1, n, {VOCABULARY}] logits,
        float[1, heads, total, size] "present.0.key", float[1, heads, total, size] "present.0.value"
    ) {{
        x = Gather(words, input_ids) q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        sum = ReduceSum <keepdims = 0> (attention_mask, axes)
        before = Sub(sum, one) last = Cast <to = 6> (before)
        shape = Shape(attention_mask) length = Gather(shape, one) all = Cast <to = 6> (length)
        a, "present.0.key", "present.0.value" =
            com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1, do_rotary = 1>
            (q, k, v, "past_key_values.0.key", "past_key_values.0.value", last, all, cos, cos)
        y = Add(x, a) product = MatMul(y, head) logits = Add(product, bias)
    }}"""


class FolderMutant(NamedTuple):
    files: dict
    feeds: list  # the keywords of each request

    def write(self, folder):
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        return folder


@cache
def decoder(kind):
    """With the number of positions in its tables."""
    if kind == "rotary":
        weights = {name: x for name, x in WEIGHTS.items() if name != "places"}
        return parse(_ROTARY, cos=normal(POSITIONS, 8), axes=[1], one=1, **weights), POSITIONS
    model = onnx.parser.parse_model(decoder_text(pageable=kind != "copying", merged=kind == "merged"))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in WEIGHTS.items())
    return model, CONTEXT


DECODERS = ("paged", "rotary", "copying", "merged")


def sound_folder(kind):
    model, positions = decoder(kind)
    rope = {"long_factor": [1.0], "original_max_position_embeddings": positions}
    window = {"layers": [5], "window_size": 8}
    documents = {
        "config.json": {
            "max_position_embeddings": 4 * positions,
            "rope_scaling": rope,
            "vocab_size": VOCABULARY,
            "hidden_size": 16,
            "num_attention_heads": 1,
        },
        "genai_config.json": {
            "model": {"type": "tiny", "decoder": {"filename": "model.onnx", "sliding_window": window}},
            "search": {"top_p": 0.9, "repetition_penalty": 1.1},
        },
        "generation_config.json": {
            "eos_token_id": [END],
            "do_sample": True,
            "temperature": 0.7,
            "top_k": 5,
            "min_new_tokens": 1,
            "stop_strings": ["never"],
        },
        "tokenizer.json": byte_tokenizer(),
        "tokenizer_config.json": {"eos_token": {"content": SPECIAL[0]}, "chat_template": TEMPLATE},
    }
    files = {name: json.dumps(content).encode() for name, content in documents.items()}
    requests = [
        {"prompt": "Hi é" + SPECIAL[1]},
        {"prompt": [{"role": "user", "content": "Hi"}], "json_schema": {"type": "array"}},
        {"prompt": [0, VOCABULARY - 1] * (positions // 2 - 2)},
    ]
    requests = [request | {"max_new_tokens": 4} for request in requests]
    return FolderMutant(files | {"model.onnx": model.SerializeToString()}, requests)


def folder_mutant(draw):
    files, requests = case = sound_folder(draw.choice(DECODERS))
    (edit,) = draw.choices(list(EDITS), list(EDITS.values()))
    edit(files, requests, draw)
    return case


def change_setting(files, requests, draw):
    name = draw.choice([name for name in files if name.endswith("config.json")])
    files[name] = json.dumps(_changed(json.loads(files[name]), draw)).encode()


def change_tokenizer(files, requests, draw):
    definition = json.loads(files["tokenizer.json"])
    model = definition["model"]
    match draw.randrange(6):
        case 0:  # an id that the model lacks, or that another token has
            model["vocab"][draw.choice("Hi[")] = draw.choice((0, END, VOCABULARY, 100_000))
        case 1:  # no token for a letter, and none for what is unknown
            del model["vocab"][draw.choice("Hi[")]
            model["unk_token"] = draw.choice((None, "?", "<unk>"))
        case 2:
            model["merges"] = [draw.choice(("H i", "H", ["H", "?!"]))]
        case _:
            definition = _changed(definition, draw)
    files["tokenizer.json"] = json.dumps(definition).encode()


def _changed(value, draw):
    """One value somewhere inside it is odd, or gone."""
    if not (value and isinstance(value, dict | list)):
        return draw.choice(ODD_VALUES)
    key, choice = draw.choice(list(value if isinstance(value, dict) else range(len(value)))), draw.random()
    if choice < 0.1:
        del value[key]
    else:
        value[key] = draw.choice(ODD_VALUES) if choice < 0.25 else _changed(value[key], draw)
    return value


def change_template(files, requests, draw):
    pieces = re.split(r"(\{[{%].*?[%}]\})", TEMPLATE)
    pieces[draw.randrange(len(pieces))] = draw.choice(("", draw.choice(pieces), *ODD_TAGS))
    files["chat_template.jinja"] = "".join(pieces).encode()


def change_model(files, requests, draw):
    original = Original(onnx.ModelProto.FromString(files["model.onnx"]), {})
    damaged = mutations.mutant(original, draw, {mutations.change_size: 15}, keeps_ports=True)
    files |= {"model.onnx": damaged.model, mutations.WEIGHTS_FILE: damaged.weights}


def change_file(files, requests, draw):
    """As a download that failed leaves it. The weights are in a file of their own."""
    model = onnx.ModelProto.FromString(files["model.onnx"])
    files[mutations.WEIGHTS_FILE] = mutations.move_weights_out(model)
    files["model.onnx"] = model.SerializeToString()
    name = draw.choice((*files, mutations.WEIGHTS_FILE))
    content = files.pop(name)
    if draw.random() < 0.8:
        cut = content[: draw.randrange(len(content))]
        files[name] = draw.choice((b"", b"[]", b"[" * 100_000, cut, mutations.change_bytes(content, draw)))


def pass_the_tables(files, requests, draw):
    """The configuration promises more tokens and positions than the model's tables have."""
    config = json.loads(files["config.json"])
    positions = config.pop("rope_scaling")["original_max_position_embeddings"]
    files["config.json"] = json.dumps(config | {"vocab_size": 2 * VOCABULARY}).encode()
    last = draw.choice((1, 1, 1, -1, VOCABULARY, 2**63))
    prompt = [*[7] * (positions + draw.choice((-3, -1, 0, 1, 70))), last]
    requests.insert(0, {"prompt": prompt, "max_new_tokens": 4})


EDITS = {
    change_setting: 6,
    change_tokenizer: 3,
    change_template: 2,
    change_model: 5,
    change_file: 2,
    pass_the_tables: 2,
}
