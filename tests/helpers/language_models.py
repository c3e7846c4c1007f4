"""A tiny language model in a folder, and what it computes, in NumPy."""

import json
from pathlib import Path

import numpy as np
import onnx

SPECIAL = ["<|end|>", "<|turn|>"]
END, TURN, VOCABULARY, CONTEXT, WIDTH = 256, 257, 264, 1024, 16  # the tokens below 256 are the bytes
TEMPLATE = """\
{% for message in messages %}
<|turn|>{{ message.role }}
{{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|turn|>assistant
{% endif %}
"""
_RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "words": _RANDOM.standard_normal((VOCABULARY, WIDTH), np.float32),
    "places": _RANDOM.standard_normal((CONTEXT, WIDTH), np.float32),
    **{name: _RANDOM.standard_normal((WIDTH, WIDTH), np.float32) / 3 for name in ("wq", "wk", "wv")},
    "head": _RANDOM.standard_normal((WIDTH, VOCABULARY), np.float32) / 2,
    # It writes printable ASCII, and never ends by itself.
    "bias": np.where(np.isin(np.arange(VOCABULARY), range(32, 127)), 0, -40).astype(np.float32),
}
_LAYER = """
    words_in = Gather(words, input_ids)
    places_in = Gather(places, position_ids)
    x = Add(words_in, places_in)
    one = Constant <value_ints = [1]> ()
    heads = Unsqueeze(x, one)
    ["/q_proj/MatMul"] q = MatMul(heads, wq)
    k = MatMul(heads, wk)
    v = MatMul(heads, wv)
    new_k = Cast <to = {code}> (k)
    new_v = Cast <to = {code}> (v)
    {keys} = Concat <axis = 2> ("past_key_values.0.key", new_k)
    {values} = Concat <axis = 2> ("past_key_values.0.value", new_v)
    all_k = Cast <to = 1> ({keys})
    all_v = Cast <to = 1> ({values})
    turned = Transpose <perm = [0, 1, 3, 2]> (all_k)
    scores = MatMul(q, turned)
    axis = Constant <value_int = 1> ()
    counts = CumSum(attention_mask, axis)
    key_counts = Unsqueeze(counts, one)
    two = Constant <value_ints = [2]> ()
    query_places = Unsqueeze(position_ids, two)
    key_places = Sub(key_counts, axis)
    visible = LessOrEqual(key_places, query_places)
    hidden = Constant <value_float = -1e30> ()
    masked = Where(visible, scores, hidden)
    shares = Softmax(masked)
    attended = MatMul(shares, all_v)
    joined = Squeeze(attended, one)
    y = Add(x, joined)
    product = MatMul(y, head)
    {logits} = Add(product, bias)
"""
_HIDDEN_CACHE = "minus = Neg(all_v) same = Neg(minus) attended = MatMul(shares, same)"


def decoder_text(cache="float", merged=False, pageable=True):
    """One layer of attention. A merged decoder has a branch for the first pass and one for the others."""

    def layer(logits, keys, values):
        code = onnx.TensorProto.DataType.Value(cache.upper())
        text = _LAYER.format(code=code, logits=logits, keys=keys, values=values)
        return text if pageable else text.replace("attended = MatMul(shares, all_v)", _HIDDEN_CACHE)

    body = layer("logits", '"present.0.key"', '"present.0.value"')
    if merged:
        branch = f"g () => (float[1, n, {VOCABULARY}] a, {cache}[1, 1, t, 16] b, {cache}[1, 1, t, 16] c)"
        causal = layer("a", "b", "c")
        unmasked = causal.replace("Softmax(masked)", "Softmax(scores)")  # as traced on one token
        body = f"""logits, "present.0.key", "present.0.value" = If (use_cache_branch)
            <then_branch = {branch} {{ {unmasked} }}, else_branch = {branch} {{ {causal} }}>"""
    return f"""
    <ir_version: 10, opset_import: ["" : 21]>
    tiny (
        int64[1, n] input_ids, int64[1, total] attention_mask, int64[1, n] position_ids,
        {"bool[1] use_cache_branch," if merged else ""}
        {cache}[1, 1, past, 16] "past_key_values.0.key", {cache}[1, 1, past, 16] "past_key_values.0.value"
    ) => (
        float[1, n, {VOCABULARY}] logits,
        {cache}[1, 1, total, 16] "present.0.key", {cache}[1, 1, total, 16] "present.0.value"
    ) {{ {body} }}"""


def save_decoder(path, text):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in WEIGHTS.items())
    onnx.save(model, path)


def byte_tokenizer():
    """GPT-2's spelling of the bytes, with no merges."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + i): x for i, x in enumerate(others)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": END + i, "content": text, **flags} for i, text in enumerate(SPECIAL)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def tiny_folder(path) -> Path:
    """A model with a byte-level tokenizer and a chat template. It is greedy unless it is told otherwise."""
    (path := Path(path)).mkdir(parents=True, exist_ok=True)
    save_decoder(path / "model.onnx", decoder_text())
    for name, content in {
        "config.json": {"max_position_embeddings": CONTEXT},
        "generation_config.json": {"eos_token_id": END},
        "tokenizer.json": byte_tokenizer(),
        "tokenizer_config.json": {"eos_token": SPECIAL[0], "chat_template": TEMPLATE},
    }.items():
        (path / name).write_text(json.dumps(content, indent=1))
    return path


def next_logits(tokens, cache=np.float32):
    """From the whole text, with no cache."""
    x = WEIGHTS["words"][tokens] + WEIGHTS["places"][: len(tokens)]
    keys, values = ((x @ WEIGHTS[name]).astype(cache).astype(float) for name in ("wk", "wv"))
    scores = keys @ (x[-1] @ WEIGHTS["wq"])
    shares = np.exp(scores - scores.max())
    return (x[-1] + shares @ values / shares.sum()) @ WEIGHTS["head"] + WEIGHTS["bias"]


def greedy_tokens(prompt, count, cache=np.float32):
    tokens = list(prompt.encode() if isinstance(prompt, str) else prompt)
    for _ in range(count):
        tokens.append(int(next_logits(tokens, cache).argmax()))
    return tokens[-count:]
