import json

import numpy as np
import onnx
import pytest

import stolon
from stolon.ir.primitives.packed import expanded
from tests.helpers.cli import assert_refused, invoke
from tests.helpers.language_models import END, decoder_text, next_logits, save_decoder, tiny_folder
from tests.helpers.models import assert_close, parse, run_onnxruntime
from tests.helpers.trainable_models import RANDOM, assert_weights, noise

DEPTH, COLUMNS = 80, 37
FIRST, WEIGHTS, X, TARGET = noise(6, DEPTH) / 3, noise(DEPTH, COLUMNS) / 8, noise(9, 6), noise(9, COLUMNS)
BATCH = {"x": X, "target": TARGET}
LEVELS, STEP = RANDOM.integers(-100, 100, WEIGHTS.shape, np.int8), np.float32(0.002)


def two_layers(second, **weights):
    text = f'g (float[N,6] x) => (float[N,{COLUMNS}] y) {{ ["/first/MatMul"] h = MatMul(x, val_1) {second} }}'
    return parse(text, val_1=FIRST, **weights)


def packed(bits, block, has_zeros):
    blocks = -(-DEPTH // block)
    levels = RANDOM.integers(0, 256, (COLUMNS, blocks, block * bits // 8), np.uint8)
    scales, zeros = (
        noise(COLUMNS, blocks) / 2 ** (bits + 2),
        RANDOM.random((COLUMNS, blocks), np.float32) * 2**bits,
    )
    node = f"""["/second/MatMul_Q4"] y = com.microsoft.MatMulNBits
        <K = {DEPTH}, N = {COLUMNS}, bits = {bits}, block_size = {block}>
        (h, levels, scales{", zeros" * has_zeros})"""
    model = two_layers(node, levels=levels, scales=scales, **{"zeros": zeros} if has_zeros else {})
    return model, expanded(levels, scales, zeros if has_zeros else np.float32(2 ** (bits - 1)), bits).T[
        :DEPTH
    ]


# Each model, its second layer's weights, and whether an export can merge into those.
SPELLINGS = {
    "MatMul": (two_layers('["/second/MatMul"] y = MatMul(h, w)', w=WEIGHTS), WEIGHTS, True),
    "Gemm": (two_layers('["/second/Gemm"] y = Gemm <transB = 1> (h, w)', w=WEIGHTS.T), WEIGHTS, True),
    "views": (
        two_layers(
            't = Transpose(w) u = Transpose(h) ["/second/Gemm"] y = Gemm <transA = 1> (u, t)', w=WEIGHTS.T
        ),
        WEIGHTS,
        True,
    ),
    "halves": (
        two_layers('c = Cast <to = 1> (w) ["/second/MatMul"] y = MatMul(h, c)', w=WEIGHTS.astype(np.float16)),
        WEIGHTS.astype(np.float16),
        False,
    ),
    "bytes": (
        two_layers('d = DequantizeLinear(w, s) ["/second/MatMul"] y = MatMul(h, d)', w=LEVELS, s=STEP),
        LEVELS * STEP,
        False,
    ),
    "columns": (
        two_layers(
            'd = DequantizeLinear(w, s, z) ["/second/MatMul"] y = MatMul(h, d)',
            w=LEVELS,
            s=WEIGHTS[0] / 50,
            z=LEVELS[0],
        ),
        (LEVELS.astype(int) - LEVELS[0]) * WEIGHTS[0] / 50,
        False,
    ),
    **{f"{x[0]} bits": (*packed(*x), False) for x in [(4, 32, False), (8, 16, True), (2, 128, True)]},
}


def by_hand(adapters, second, scale):
    """The output, and each adapter's gradient."""
    pairs = [(adapters[f"{x}.lora_A.weight"], adapters[f"{x}.lora_B.weight"]) for x in ("first", "second")]
    first, second = (
        w + scale * (b @ a).T.astype(float) for w, (a, b) in zip((FIRST, second), pairs, strict=True)
    )
    slope = 2 * ((y := X @ first @ second) - TARGET) / y.size
    found = {}
    for name, (a, b), g in zip(
        ("first", "second"), pairs, (second @ slope.T @ X, slope.T @ X @ first), strict=True
    ):
        found |= {f"{name}.lora_A.weight": scale * b.T @ g, f"{name}.lora_B.weight": scale * g @ a.T}
    return y.astype(np.float32), found


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_adapters_learn_and_the_export_gives_what_predict_gives(spelling, device, tmp_path):
    model, second, is_merged = SPELLINGS[spelling]
    trainer = stolon.Trainer(
        model, "mse", stolon.Adam(0.02), lora=stolon.LoRA(rank=3, alpha=6), device=device
    )
    assert_close(trainer.predict({"x": X}).values(), [(X @ FIRST @ second).astype(np.float32)])
    losses = trainer.fit([BATCH] * 5, progress=False)
    y, gradients = by_hand(trainer.weights(), second, 2)
    assert losses[-1] < losses[0]
    assert_weights(trainer.gradients(BATCH), gradients)
    assert_close(trainer.predict({"x": X}).values(), [y])
    trainer.export(tmp_path / "tuned.onnx")
    assert_close(stolon.load(tmp_path / "tuned.onnx").run({"x": X}).values(), [y])
    tuned = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tuned)
    assert (tuned.graph.node == model.graph.node) == is_merged
    assert not [x for x in tuned.graph.initializer if x.name.startswith("first")]


INTEGERS = {
    "dynamic": """q, scale, zero = DynamicQuantizeLinear(h) ["/second/MatMul"] i = MatMulInteger(q, w, zero)
        f = Cast <to = 1> (i) both = Mul(scale, s) y = Mul(f, both)""",
    "fused": '["/second/MatMul"] y = com.microsoft.DynamicQuantizeMatMul(h, w, s)',
    "static": """q = QuantizeLinear(h, step, middle) r = DequantizeLinear(q, step, middle)
        d = DequantizeLinear(w, s) ["/second/MatMul"] y = MatMul(r, d)""",
}


@pytest.mark.parametrize("spelling", INTEGERS)
def test_gradients_pass_the_quantisers_of_an_integer_model(spelling, tmp_path):
    model = two_layers(INTEGERS[spelling], w=LEVELS, s=STEP, step=np.float32(0.05), middle=np.uint8(128))
    trainer = stolon.Trainer(model, "mse", stolon.Adam(0.01), lora=stolon.LoRA(rank=3, alpha=3))
    trainer.fit([BATCH] * 3, progress=False)
    y, gradients = by_hand(trainer.weights(), LEVELS * STEP, 1)
    assert_weights(trainer.gradients(BATCH), gradients)
    trainer.export(tmp_path / "tuned.onnx")
    (predicted,) = trainer.predict({"x": X}).values()
    assert_close([predicted], stolon.load(tmp_path / "tuned.onnx").run({"x": X}).values())
    assert 1e-4 < np.abs(predicted - y).max() < 0.1  # it is rounded again


@pytest.mark.parametrize("spelling", ["bytes", "4 bits"])
def test_frozen_weights_stay_packed_in_both_passes(spelling):
    def weight_bytes(name):
        trainer = stolon.Trainer(SPELLINGS[name][0], "mse", lora=stolon.LoRA(rank=1))
        return trainer.summary({"x": X.shape, "target": TARGET.shape}).weight_bytes

    assert weight_bytes(spelling) < weight_bytes("MatMul") - WEIGHTS.nbytes / 2


def test_a_quantisers_range_still_clips():
    model = two_layers(INTEGERS["static"], w=LEVELS, s=STEP, step=np.float32(0.004), middle=np.uint8(0))
    loss = stolon.Trainer(model, "mse", lora=stolon.LoRA()).step(BATCH)
    assert loss == pytest.approx(np.mean(((X @ FIRST).clip(0, 1.02) @ LEVELS * STEP - TARGET) ** 2), 1e-5)


def test_a_tied_weight_keeps_its_adapter_beside_it_and_other_weights_may_train_too(tmp_path):
    model = parse(
        """g (int64[N] ids) => (float[N,7] y) {
            h = Gather(table, ids) ["/mix/MatMul"] m = MatMul(h, w)
            t = Transpose(table) ["/head/MatMul"] y = MatMul(m, t) }""",
        table=noise(7, 4),
        w=noise(4, 4),
    )
    trainer = stolon.Trainer(model, optimizer=stolon.SGD(0.5), lora=stolon.LoRA(rank=2), trainable=["w"])
    trainer.fit([{"ids": np.arange(7), "target": np.arange(7)[::-1]}] * 3, progress=False)
    trainer.export(tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert {x.name for x in tuned.graph.initializer if "weight" in x.name} == {
        f"head.lora_{x}.weight" for x in "AB"
    }
    assert_close(
        run_onnxruntime(tuned, {"ids": np.arange(7)}), trainer.predict({"ids": np.arange(7)}).values()
    )


@pytest.mark.parametrize(
    "body",
    [
        "h = Gemm <transB = 1> (x, w) r = Tanh(h) y = MatMul(r, w) z = Neg(y)",
        "h = MatMul(x, w) y = MatMul(h, w) z = Neg(y)",
        "y = MatMul(x, w) z = Identity(w)",
        "y = MatMul(x, w) z = MatMul(x, v)",
    ],
)
def test_an_export_is_right_however_a_weight_is_shared(body, tmp_path):
    model = parse(
        f"g (float[N,4] x) => (float[N,4] y, float[M,4] z) {{ {body} }}", w=noise(4, 4) / 2, v=noise(4, 4)
    )
    trainer, x = stolon.Trainer(model, "mse", stolon.Adam(0.05), lora=stolon.LoRA(rank=2)), noise(5, 4)
    trainer.fit([{"x": x, "target": x}] * 3, progress=False)
    trainer.export(tmp_path / "tuned.onnx")
    assert_close(
        run_onnxruntime(onnx.load(tmp_path / "tuned.onnx"), {"x": x}), trainer.predict({"x": x}).values()
    )


def test_labels_are_shifted_even_if_they_are_named_as_the_target(tmp_path):
    usual, named = (stolon.Trainer(tiny_folder(tmp_path), target=name) for name in ("target", "labels"))
    batch = usual.encode(["Hello"])
    assert named.evaluate([batch]) == usual.evaluate([batch])
    assert usual.predict(batch, "logits")["logits"].shape[:2] == (1, 6)


def test_globs_match_the_module_paths_in_metadata():
    model = two_layers("y = MatMul(h, val_97)", val_97=WEIGHTS)
    model.graph.node[1].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'layers.0.q_proj', 'linear']"
    )
    trainer = stolon.Trainer(model, "mse", lora=stolon.LoRA(["*_proj"], rank=2))
    shapes = {name: x.shape for name, x in trainer.weights().items()}
    assert shapes == {
        "layers.0.q_proj.lora_A.weight": (2, DEPTH),
        "layers.0.q_proj.lora_B.weight": (COLUMNS, 2),
    }
    assert list(stolon.Trainer(model, "mse", trainable="*_proj").weights()) == ["val_97"]
    with pytest.raises(
        stolon.InputError, match=r"'\*_fc' matches no matmul.* has 'first', 'layers.0.q_proj'"
    ):
        stolon.Trainer(model, "mse", lora=stolon.LoRA(["*_proj", "*_fc"]))


def test_a_run_resumes_under_a_limit_and_only_with_the_same_adapters(tmp_path):
    def trainer(alpha=4, **options):
        return stolon.Trainer(SPELLINGS["4 bits"][0], "mse", lora=stolon.LoRA(rank=2, alpha=alpha), **options)

    unbroken = trainer().fit([BATCH] * 4, progress=False)
    trainer().fit([BATCH] * 2, callbacks=[stolon.Checkpoint(tmp_path)], progress=False)
    assert trainer(memory_limit="2MiB").fit([BATCH] * 4, resume=tmp_path, progress=False) == unbroken[2:]
    with pytest.raises(
        stolon.InputError, match=r"saved with rank=2, alpha=4.0, and this trainer has rank=2, alpha=8"
    ):
        trainer(8).fit([BATCH] * 4, resume=tmp_path)


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]


@pytest.mark.parametrize("merged", [False, True])
def test_a_folder_goes_in_and_a_folder_that_generates_comes_out(merged, tmp_path):
    folder = tiny_folder(tmp_path / "tiny")
    save_decoder(folder / "model.onnx", decoder_text(merged=merged))
    trainer, ids = stolon.Trainer(folder, optimizer=stolon.Adam(0.05), lora=stolon.LoRA()), list(b"Hello")
    logits = np.array([next_logits(ids[:n]) for n in range(1, 5)])
    loss = np.mean(np.logaddexp.reduce(logits, 1) - logits[range(4), ids[1:]])
    assert trainer.evaluate([{"input_ids": [ids]}])["loss"] == pytest.approx(loss, 1e-5)
    padded = {"input_ids": [[*ids, 0]], "attention_mask": [[1] * 5 + [0]]}
    assert trainer.evaluate([padded])["loss"] == pytest.approx(loss, 1e-5)
    assert_close([trainer.predict({"input_ids": [ids[:4]]})["logits"][0]], [logits.astype(np.float32)], 1e-4)

    trainer.fit([trainer.encode([CHAT])] * 150, progress=False)
    trainer.export(tmp_path / "tuned")
    with stolon.LanguageModel(tmp_path / "tuned") as tuned:
        assert tuned.generate(CHAT[:1], max_new_tokens=8).text == "Yo"


def test_only_replies_and_their_ends_are_learned(tmp_path):
    trainer = stolon.Trainer(tiny_folder(tmp_path), lora=stolon.LoRA())
    examples = [
        "abc",
        {"text": "ab"},
        {"prompt": "a", "completion": "bc"},
        CHAT * 2,
        {"prompt": CHAT + CHAT[:1], "completion": CHAT[1:]},
    ]
    batch, reply = trainer.encode(examples), [*b"Yo", END, *b"\n"]
    learned = [row[row >= 0].tolist() for row in batch["labels"]]
    assert learned == [[*b"bc", END], [*b"b", END], [*b"bc", END], reply * 2, reply]
    assert batch["attention_mask"].sum(1).tolist()[:3] == [4, 3, 4]
    assert trainer.encode(["abcdef"], max_length=3)["input_ids"].tolist() == [list(b"abc")]
    for example, cause in [
        (CHAT[:1], "no reply"),
        ("a" * 2000, "2001 tokens"),
        ({"body": "a"}, "the keys"),
        ("", "empty"),
    ]:
        with pytest.raises(stolon.InputError, match=f"example 1: .*{cause}"):
            trainer.encode(["a", example])


def test_the_command_trains_on_json_lines(tmp_path, capfd, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    folder, data = tiny_folder(tmp_path / "tiny"), tmp_path / "chats.jsonl"
    lines = [json.dumps({"messages": CHAT}), "", json.dumps("a\u2028b", ensure_ascii=False)]
    data.write_text("\r\n".join(lines), "utf-8-sig")

    def train(*more):
        options = "--lora", "w?", "--lora-rank", 2, "--epochs", 2, "--validation", "~/chats.jsonl"
        return invoke(capfd, *map(str, ("train", folder, data, *options, *more)))

    outcome = train("--output", tmp_path / "tuned")
    assert outcome.out.count("validation loss") == 2
    assert (tmp_path / "tuned/tokenizer.json").read_text() == (folder / "tokenizer.json").read_text()
    assert_refused(train("-o", tmp_path / "tuned", "--output", "logits"), "--loss-output")
    data.write_text(f'{lines[0]}\n{{"text": "cut')
    assert_refused(train("-o", tmp_path / "other"), "line 2: each line must be one JSON value")
