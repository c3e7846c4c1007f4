"""A decoder over pages gives what its file gives token by token, and the same bits however it is batched."""

import numpy as np
import onnx
import onnxruntime
import pytest

import stolon
from stolon.backends.cpu.target import runnable_targets
from stolon.frontend.model_file import ModelFile
from stolon.frontend.one_token import lower_one_token
from stolon.generate.copying_decoder import CopyingDecoder
from stolon.generate.decoder import Extension
from stolon.generate.folder import ModelFolder
from stolon.generate.paged_decoder import PagedDecoder
from stolon.generate.ports import DecoderPorts
from stolon.ir.cache_layer import PAGE_LENGTH
from stolon.loading import linking
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.passes.decoding.paging import paged_decoder
from stolon.passes.pipeline import simplified
from stolon.storage.source import Source
from tests.helpers.cuda import cuda_families
from tests.helpers.fences import guarded_memory
from tests.helpers.interpreter import interpret
from tests.helpers.language_models import CONTEXT, VOCABULARY, WEIGHTS, tiny_folder
from tests.helpers.models import parse
from tests.helpers.systems import name_of_target

f32 = np.float32
TEXTS = np.random.default_rng(0).integers(0, VOCABULARY, (3, 600)).tolist()
NUMBERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "last": [-1], "window": [70], "i0": 0, "i1": 1}
FRAME = """
    tiny (int64[1, n] input_ids, int64[1, total] attention_mask, {cache} past_key, {cache} past_value)
      => (float[1, n, {vocabulary}] logits, {cache} present_key, {cache} present_value) {{
        embedded = Gather(words, input_ids)
        total = Shape <start = 1> (attention_mask)
        before = Shape <start = 2, end = 3> (past_key)
        {layer}
        mixed = MatMul(y, wo)
        z = Add(embedded, mixed)
        logits = MatMul(z, head)
    }}"""


def save(path, layer, heads=2, shared=1, size=8, cache="float", **weights):
    random, ports = np.random.default_rng(0), f"{cache}[1, {shared}, ?, {size}]"
    widths = {"wq": heads * size, "wk": shared * size, "wv": shared * size}
    weights = {name: random.standard_normal((16, n), f32) / 4 for name, n in widths.items()} | weights
    weights["wo"] = random.standard_normal((heads * size, 16), f32) / heads
    text = FRAME.format(cache=ports, vocabulary=VOCABULARY, layer=layer)
    constants = {name: WEIGHTS[name] for name in ("words", "places", "head")} | NUMBERS | weights
    onnx.save(parse(text, **constants), tiny_folder(path) / "model.onnx")
    return path


def grouped(path, heads=2, shared=1, size=8, cache="float", options="", x="x = Identity(embedded)"):
    """As GenAI's builder writes it. A cache of "bytes" has matmuls that may round their activations."""
    random, code = np.random.default_rng(1), 10 if cache == "float16" else 1
    projections, weights = "q0 = MatMul(x, wq) k0 = MatMul(x, wk) v0 = MatMul(x, wv)", {}
    if cache == "bytes":
        form = f"com.microsoft.MatMulNBits <K = 16, N = {shared * size}, block_size = 16, accuracy_level = 4>"
        projections = f"q0 = MatMul(x, wq) k0 = {form} (x, wk, scales) v0 = {form} (x, wv, scales)"
        weights = {name: random.integers(0, 256, (shared * size, 1, 8), np.uint8) for name in ("wk", "wv")}
        cache, weights["scales"] = "float", np.full(shared * size, 0.05, f32)
    layer = f"""{x} {projections}
        q = Cast <to = {code}> (q0) k = Cast <to = {code}> (k0) v = Cast <to = {code}> (v0)
        length = ReduceSum <keepdims = 0> (attention_mask, one)
        end = Sub(length, one) end32 = Cast <to = 6> (end) total32 = Cast <to = 6> (total)
        out, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = {heads}, kv_num_heads = {shared} {options}>
            (q, k, v, past_key, past_value, end32, total32)
        y = Cast <to = 1> (out)"""
    return save(path, layer, heads, shared, size, cache, **weights)


def masked(path, mask):
    """As PyTorch writes it, with `bias` left to the text `mask`."""
    layer = f"""
        rows = Unsqueeze(embedded, one)
        q0 = MatMul(embedded, wq) q1 = Reshape(q0, by_head) q = Transpose <perm = [0, 2, 1, 3]> (q1)
        k = MatMul(rows, wk) v = MatMul(rows, wv)
        present_key = Concat <axis = 2> (past_key, k) present_value = Concat <axis = 2> (past_value, v)
        turned = Transpose <perm = [0, 1, 3, 2]> (present_key) scores = MatMul(q, turned)
        count = Squeeze(total) keys = Range(i0, count, i1) age = Sub(before, keys)
        {mask}
        biased = Add(scores, bias) shares = Softmax(biased) out = MatMul(shares, present_value)
        joined = Transpose <perm = [0, 2, 1, 3]> (out) y = Reshape(joined, flat)"""
    random = np.random.default_rng(2)
    tables = {"table": random.standard_normal((CONTEXT, CONTEXT), f32), "slopes": f32([[[-0.1]], [[-0.5]]])}
    shapes = {"by_head": [1, -1, 2, 8], "flat": [1, -1, 16]}
    return save(path, layer, nothing=f32(0), lowest=np.finfo(f32).min, **tables, **shapes)


def one_by_one(folder, tokens):
    """ONNX Runtime's logits after each token."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    signature = ModelFile(Source((folder / "model.onnx").read_bytes())).signature()
    ports = DecoderPorts(signature.inputs, signature.outputs, ModelFolder(folder, None))
    cache, rows = [np.zeros(x.shape(0), x.past.dtype) for x in ports.cache], []
    for position, token in enumerate(tokens):
        feeds = ports.feeds([token], position) | {
            x.past.name: y for x, y in zip(ports.cache, cache, strict=True)
        }
        logits, *cache = session.run(None, feeds)
        rows.append(logits[0, 0])
    return np.array(rows)


def in_passes(decoder, texts, cuts):
    """The logits at each cut of each text. The texts go side by side, each with cuts of its own."""
    caches, found = [decoder.new_cache() for _ in texts], {}
    for ends in zip(*cuts, strict=True):
        parts = [Extension(x, text[len(x.tokens) : end], True) for x, text, end in zip(caches, texts, ends)]  # noqa: B905
        found |= dict(zip(enumerate(ends), decoder.forward(parts), strict=True))
    return found


def check(folder, tolerance=2e-5, length=530, **options):
    """Long runs, short ones and single tokens, on each side of where pages and spans end."""
    cuts = [1, 2, 40, 63, 64, 65, 256, 257, 260, 500, 512, 513]
    cuts = [*(cut for cut in cuts if cut < length), length]
    expected = one_by_one(folder, TEXTS[0][:length])
    with guarded_memory(), stolon.LanguageModel(folder, threads=2, **options) as lm:
        decoder = lm._decoder
        assert isinstance(decoder, PagedDecoder)
        alone = in_passes(decoder, TEXTS[:1], [cuts])
        for (_, end), logits in alone.items():
            assert np.abs(logits - expected[end - 1]).max() < tolerance * np.abs(expected).max(), end
        others = [range(1, len(cuts) + 1), range(40, 40 * len(cuts) + 1, 40)]
        together = in_passes(decoder, [TEXTS[1], TEXTS[0], TEXTS[2]], [others[0], cuts, others[1]])
        singly = in_passes(decoder, TEXTS[:1], [range(1, length + 1)])
        for (_, end), logits in alone.items():
            assert np.array_equal(logits, together[1, end])
            assert np.array_equal(logits, singly[0, end])


GROUPS = [
    ((6, 2, 64, "bytes", ""), 3e-4),
    ((2, 2, 8, "float", ", softcap = 3.0"), 2e-5),
    ((7, 1, 80, "float", ", local_window_size = 70"), 2e-5),
    ((4, 1, 24, "float16", ""), 2e-3),
    ((2, 1, 256, "bytes", ", local_window_size = 300"), 3e-4),
    ((128, 1, 8, "float", ""), 2e-5),
]


@pytest.mark.sweep
@pytest.mark.parametrize("target", runnable_targets(), ids=name_of_target)
@pytest.mark.parametrize(("form", "tolerance"), GROUPS, ids=str)
def test_each_form_of_attention_on_each_processor(form, tolerance, target, tmp_path, monkeypatch):
    monkeypatch.setattr(linking, "runnable_targets", lambda precision: [target])
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "cache"))
    check(grouped(tmp_path, *form), tolerance)


@pytest.mark.sweep
@pytest.mark.parametrize(("form", "tolerance"), GROUPS, ids=str)
def test_each_form_of_attention_on_a_gpu(form, tolerance, gpu, tmp_path):
    """It does not round activations, which ONNX Runtime does."""
    check(grouped(tmp_path, *form), 2e-2 if "bytes" in form else tolerance, device=gpu)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_pages_compile_for_cuda(architecture, tmp_path):
    folder = grouped(tmp_path, 4, 1, 24, "float16", ", local_window_size = 70")
    decoding = ModelFolder(folder, None).decoding()._replace(may_page=True)
    assert {"append", "attention", "merge"} <= cuda_families(folder / "model.onnx", architecture, decoding)


MASKS = {
    "window": "seen = Less(age, window) bias = Where(seen, nothing, lowest)",
    "first and last": """near = Less(age, window) first = Less(keys, three) seen = Or(near, first)
        bias = Where(seen, nothing, lowest)""",
    "by distance": "far = Cast <to = 1> (age) bias = Mul(far, slopes)",
    "row of a table": "row = Slice(table, before, total, zero) bias = Slice(row, zero, total, one)",
    "from the end": """floats = Cast <to = 1> (keys) waves = Sin(floats) back = Sub(last, keys)
        bias = Gather(waves, back)""",
    "joined": """old = ConstantOfShape <value = float[1] {-2}> (before) own = Cast <to = 1> (one)
        bias = Concat <axis = 0> (old, own)""",
    "scattered": """blank = ConstantOfShape(total) floats = Cast <to = 1> (keys) waves = Sin(floats)
        bias = ScatterElements(blank, age, waves)""",
    "centred": """floats = Cast <to = 1> (keys) waves = Sin(floats) sum = ReduceSum(waves)
        bias = Mul(waves, sum)""",
    "running": "floats = Cast <to = 1> (keys) waves = Sin(floats) bias = CumSum(waves, i0)",
}


@pytest.mark.sweep
@pytest.mark.parametrize("way", MASKS)
def test_each_spelling_of_a_mask(way, device, tmp_path):
    check(masked(tmp_path, MASKS[way]), device=device)


def test_a_deep_matmul_sums_in_one_order_for_any_number_of_tokens(device, tmp_path):
    """It lies before the attention, since what follows that is computed for few tokens."""
    x = "wide = MatMul(embedded, head) deep = MatMul(wide, words) x = Softsign(deep)"
    check(grouped(tmp_path, x=x), length=70, device=device)


def test_each_token_picks_its_own_experts(tmp_path):
    x = """best, which = TopK(embedded, three) shares = Softmax(best)
        x = ScatterElements <axis = -1> (embedded, which, shares)"""
    check(grouped(tmp_path, x=x), length=20)


def test_a_scale_for_the_whole_tensor_is_taken_token_by_token(tmp_path):
    x = "bytes, scale, offset = DynamicQuantizeLinear(embedded) x = DequantizeLinear(bytes, scale, offset)"
    check(grouped(tmp_path, x=x), length=70)


@pytest.mark.parametrize("form", [GROUPS[0][0], GROUPS[2][0]], ids=str)
def test_the_primitives_mean_the_same_in_numpy(form, tmp_path):
    folder, tokens = grouped(tmp_path, *form), TEXTS[0][:100]
    model = ModelFile(Source((folder / "model.onnx").read_bytes()))
    graph, page_bytes, _ = paged_decoder(
        simplified(lower_one_token(model, ModelFolder(folder, None).decoding()))
    )
    pages = [np.zeros(page_bytes, np.uint8) for _ in range(-(-len(tokens) // PAGE_LENGTH))]
    table, counted = np.array([[page.ctypes.data for page in pages]]), np.arange(len(tokens))
    (logits,) = interpret(graph, [np.array(tokens), counted, counted * 0, table, counted])
    expected = one_by_one(folder, tokens)
    assert np.abs(logits - expected).max() < 0.01 * np.abs(expected).max()  # it rounds no activations


def test_a_cache_stays_where_it_is_and_shares_its_full_pages(device, tmp_path):
    with stolon.LanguageModel(grouped(tmp_path), device=device) as lm:
        decoder, text = lm._decoder, TEXTS[0]
        decoder.forward([Extension(cache := decoder.new_cache(), text[:100], False)])
        pages, fork = list(cache.pages), cache.fork(70)
        decoder.forward([Extension(fork, TEXTS[1][:10], False)])  # which must not reach the other's rows
        (logits,) = decoder.forward([Extension(cache, text[100:200], True)])
        assert (cache.pages[:2], len(cache.pages)) == (pages, 4)
        assert [page in pages for page in fork.pages] == [True, False]
        assert np.array_equal(logits, in_passes(decoder, [text], [[200]])[0, 200])


def test_a_request_with_no_finite_logits_spoils_no_other(tmp_path):
    x = "flag = Equal(input_ids, zero) wide = Unsqueeze(flag, two) x = Where(wide, nan, embedded)"
    folder = grouped(tmp_path, cache="bytes", x="nan = Constant <value_float = nan> () " + x)
    with stolon.LanguageModel(folder) as lm:
        decoder, good = lm._decoder, [[5, 6, 7]]
        expected = in_passes(decoder, good, [[3]])[0, 3]
        found = in_passes(decoder, [[5, 0, 7] * 20, *good], [[60], [3]])
        assert np.isnan(found[0, 60]).all()
        assert np.array_equal(found[1, 3], expected)
        assert np.array_equal(
            in_passes(decoder, good, [[3]])[0, 3], expected
        )  # in a page that was used before


# Pages would change each of these.
MEDDLING = {
    "reads": "e = Exp(past_value) t = ReduceSum <keepdims = 0> (e) c = Sin(t) x = Add(embedded, c)",
    "branches": """first = Less(before, one)
        x = If(first) <then_branch = a () => (u) { u = Neg(embedded) },
                       else_branch = b () => (w) { w = Identity(embedded) }>""",
    "counts": "z0 = NonZero(input_ids) z1 = ReduceSum(z0) c = Cast <to = 1> (z1) x = Add(embedded, c)",
}


@pytest.mark.sweep
@pytest.mark.parametrize("way", MEDDLING)
def test_a_model_that_cannot_be_paged_runs_as_it_is(way, tmp_path):
    folder = grouped(tmp_path, x=MEDDLING[way])
    with stolon.LanguageModel(folder) as lm:
        assert isinstance(lm._decoder, CopyingDecoder)
        tokens = lm.generate([40], max_new_tokens=12).tokens
    assert tokens == one_by_one(folder, [40, *tokens[:-1]]).argmax(-1).tolist()


def test_a_warning_tells_why_a_model_is_not_paged_even_on_a_warm_start(tmp_path, monkeypatch):
    folder = grouped(tmp_path, x=MEDDLING["reads"])
    for _ in range(2):
        with pytest.warns(UserWarning, match="which is slow: Exp node 'e' reads a cache") as caught:
            stolon.LanguageModel(folder).close()
        assert [warning.filename for warning in caught] == [__file__]
        monkeypatch.setattr(OnnxCompiler, "compile", None)


def test_a_cache_may_join_its_heads_with_the_batch(tmp_path):
    layer = """q = MatMul(embedded, wq) qs = Concat <axis = 0> (q, q)
        k = MatMul(embedded, wk) ks = Concat <axis = 0> (k, q) vs = Concat <axis = 0> (q, k)
        present_key = Concat <axis = 1> (past_key, ks) present_value = Concat <axis = 1> (past_value, vs)
        turned = Transpose <perm = [0, 2, 1]> (present_key) scores = MatMul(qs, turned)
        shares = Softmax(scores) out = MatMul(shares, present_value) y = ReduceSum(out, zero)"""
    model = onnx.load(save(tmp_path, layer, heads=1) / "model.onnx")
    for port in (*model.graph.input[2:], *model.graph.output[1:]):
        del (axes := port.type.tensor_type.shape.dim)[0]
        axes[0].dim_param = "batch_size x num_heads"
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text('{"n_head": 2}')
    check(tmp_path, length=5)
