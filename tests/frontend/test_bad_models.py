"""Bad input gives an error that names its cause, and never ends the process."""

import copy

import numpy as np
import onnx
import pytest
from onnx import helper

import stolon
from stolon.cli.tools import show_assembly
from stolon.frontend import structure
from stolon.frontend.model_file import ModelFile
from stolon.ir import folding
from stolon.storage.source import Source
from tests.helpers.models import assert_close, parse, run_compiled, run_onnxruntime
from tests.helpers.originals import ORIGINALS

X = np.float32([1, -2, 3])
W = np.float32([10, 20, 30])


def graph(nodes, opset=21, **weights):
    return parse(f"g (float[3] x) => (float[3] y) {{ {nodes} }}", opset, **weights)


def refused(model, cause):
    with pytest.raises(stolon.ModelError, match=cause):
        stolon.load(model)


def with_functions(bodies):
    """A model that calls F0. Function i is called Fi, and makes y of x."""
    model = graph("y = local.F0(x)")
    model.opset_import.add(domain="local", version=1)
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    for index, body in enumerate(bodies):
        model.functions.append(onnx.parser.parse_function(f"{header} F{index} (x) => (y) {{ {body} }}"))
    return model


def branches(nodes):
    branch = f"b () => (float[3] r) {{ {nodes} }}"
    return f"If (c) <then_branch = {branch}, else_branch = {branch}>"


class TestFiles:
    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (b"", "is empty"),
            (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"),
            (b"\n<!DOCTYPE html><html></html>", "HTML"),
            (b"PK\x03\x04 a checkpoint", "not an ONNX model"),
        ],
    )
    def test_something_else(self, tmp_path, content, cause):
        (tmp_path / "model.onnx").write_bytes(content)
        refused(tmp_path / "model.onnx", cause)

    def test_cut_off_anywhere(self):
        model = graph("y = Add(x, w)", w=W)
        del model.opset_import[1:]
        data = model.SerializeToString()
        for length in range(1, len(data)):
            refused(data[:length], "truncated")

    @pytest.mark.parametrize(
        ("name", "cause"),
        [("absent.onnx", "cannot read"), (".", "is a folder"), ("nul\0.onnx", "cannot read")],
    )
    def test_no_file(self, tmp_path, name, cause):
        refused(tmp_path / name, cause)

    @pytest.mark.parametrize("text", [b"middle", b"Relu", b"batch", b"tanh"])
    def test_invalid_utf8(self, text):
        nodes = 'middle = Relu(x) y = Gelu <approximate = "tanh"> (middle)'
        model = parse(f"g (float[batch] x) => (float[batch] y) {{ {nodes} }}")
        refused(model.SerializeToString().replace(text, b"\xff" * len(text)), "not valid UTF-8")


class TestStructure:
    def test_nodes_are_sorted(self, run):
        model = graph("y = Sub(b, a) b = Mul(a, a) a = Neg(x)")
        assert_close(run(model, {"x": X}), [X * X + X])

    def test_subgraphs_are_sorted_and_what_they_capture_counts(self):
        model = graph(f"y = {branches('r = Neg(s) s = Abs(late)')} late = Neg(x)", c=True)
        late, choice = ModelFile(Source(model.SerializeToString())).proto.graph.node
        assert late.output == ["late"]
        assert [node.op_type for node in choice.attribute[0].g.node] == ["Abs", "Neg"]

    @pytest.mark.parametrize(
        ("nodes", "cause"),
        [
            ("a = Add(x, y) y = Neg(a)", "cycle: .*'a'.*'y'"),
            ("y = Add(x, y)", "cycle"),
            (f"y = {branches('r = Neg(y)')}", "cycle: If"),
            ("y = Add(x, ghost)", "Add.* needs 'ghost', which nothing produces"),
            (f"y = {branches('r = Neg(ghost)')}", "Neg.* needs 'ghost'"),
            ("z = Neg(x)", "output.* needs 'y'"),
            ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
            ("x = Neg(c) y = Abs(x)", "'x' is defined twice"),
            ("a = Foo(x) y = Bar(a)", "Bar.*Foo"),
        ],
    )
    def test_broken_graphs(self, nodes, cause):
        refused(graph(nodes, c=True), cause)

    def test_an_initializer_may_be_repeated_only_as_it_is(self):
        model = graph("y = Add(x, w)", w=W)
        model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
        assert_close(run_compiled(model, {"x": X}), [X + W])
        model.graph.initializer.append(onnx.numpy_helper.from_array(-W, "w"))
        refused(model, "'w' is defined twice")

    def test_recursive_functions(self):
        refused(with_functions(["y = local.F1(x)", "y = local.F0(x)"]), "cycle: 'F0' -> 'F1' -> 'F0'")

    def test_recursion_through_both_names_of_the_default_domain(self):
        model = with_functions(["y = F0(x)"])
        model.functions[0].domain = model.graph.node[0].domain = "ai.onnx"
        refused(model, "cycle: 'F0' -> 'F0'")

    def test_opsets(self):
        refused(graph("y = Neg(x)", onnx.defs.onnx_opset_version() + 1), "newest known")
        refused(graph("y = Add(x, x)", 6), "Add from opset 6, and the oldest supported is 7")
        assert_close(run_compiled(graph("y = Neg(x)", 6), {"x": X}), [-X])  # unchanged in opset 7


class TestNodes:
    @pytest.mark.parametrize(
        ("nodes", "cause"),
        [
            ('y = MatMul(x, "")', "the input 'b' must be a tensor, but is absent"),
            ("s = SequenceConstruct(x) y = Elu(s)", "must be a tensor, but is a sequence"),
            ("y = SequenceLength(x)", "must be a sequence, but is a tensor"),
            ("y = Softmax <axis = 0.5> (x)", "the attribute 'axis' must be an integer, but is a float"),
            ('y = Elu <alpha = "a"> (x)', "'alpha' must be a float, but is a string"),
            ("y = Transpose <perm = [0.0]> (x)", "must be a list of integers, but is a list of floats"),
            ("y = MaxPool <kernel_shape = [1], strides = [1.5]> (w)", "'strides' must be a list of integers"),
            ("y = com.microsoft.FusedConv <colour = 1> (w, w)", "unexpected attribute 'colour'"),
            ("y = Constant <value = 1.5> ()", "'value' must be a tensor"),
            ("s = Cast <to = 9> (x) y = Clip(s)", "the input 'input' cannot have the type bool"),
            ("e = Cast <to = 17> (w) y = RNN(e, e, e)", "floats of 16 bits or more"),
            ("y, z = Neg(x)", "has only 1 outputs"),
            ("s = SequenceConstruct(x) y = SequenceAt(s, two)", "a position is one integer"),
            ('y = Resize(x, "", two)', "the scales must be floats"),
            ("y = RMSNormalization(x, x)", r"RMSNormalization \(which opset 21 does not have yet\)"),
            ("y = not.imported.Scaler(x)", "unsupported operators: not.imported.Scaler"),
        ],
    )
    def test_the_cause_is_named(self, nodes, cause):
        refused(graph(nodes, w=np.ones((1, 1, 2), "f"), two=[0, 0]), cause)

    @pytest.mark.parametrize(
        ("nodes", "cause"),
        [
            ("y = DFT(w, huge)", "the length of a transform"),
            (f"y = ConvTranspose <strides = [{2**31}]> (w, w)", "too large"),
            (f"y = ConvTranspose <strides = [2], dilations = [{2**31}]> (w, w)", "too large"),
            ("y = GatherND(x, empty)", "more coordinates than"),
            (
                f"""y = TfIdfVectorizer <mode = "TF", min_gram_length = 1, max_gram_length = 1,
                    max_skip_count = 0, ngram_counts = [0, {2**45}], ngram_indexes = [0]> (x)""",
                "ngram_counts",
            ),
        ],
    )
    def test_absurd_numbers_are_refused_at_once(self, nodes, cause):
        weights = {"w": np.ones((1, 1, 2), "f"), "huge": 2**62, "empty": np.ones((0, 2**39), np.int64)}
        refused(graph(nodes, **weights), cause)


class TestLimits:
    @pytest.mark.parametrize(
        ("sizes", "cause"),
        [([-3], "negative"), ([2**62, 2**62, 0], "the limit is"), ([1] * 40, "40 axes"), ([4], "damaged")],
    )
    def test_sizes_of_a_weight(self, sizes, cause):
        model = graph("y = Add(x, w)", w=W)
        model.graph.initializer[0].dims[:] = sizes
        refused(model, f"'w'.*{cause}")

    def test_size_of_an_input(self):
        refused(parse(f"g (float[{2**62}] x) => (float[N] y) {{ y = Neg(x) }}"), "'x'.*the limit is")

    def test_size_of_a_sparse_weight(self):
        model = graph("y = Add(x, w)")
        values, indices = onnx.numpy_helper.from_array(W, "w"), onnx.numpy_helper.from_array(np.arange(3))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2**35]))
        refused(model, "'w'.*the limit is")

    def test_number_of_nodes(self, monkeypatch):
        monkeypatch.setattr(structure, "MOST_NODES", 2)
        refused(graph(f"y = {branches('r = Neg(x)')}", c=True), "more than 2 nodes")

    def test_functions_that_multiply(self):
        bodies = [f"a = local.F{i + 1}(x) y = local.F{i + 1}(a)" for i in range(30)]
        refused(with_functions([*bodies, "y = Neg(x)"]), "more than 1,000,000 nodes")

    def test_graph_attributes_that_multiply(self):
        twice = "y = If <then_branch: graph = @body, else_branch: graph = @body> (x)"
        call = "r = Neg(x)"
        for _ in range(4):
            call = f"r = local.F1 <body = b () => (float[3] r) {{ {call} }}> (x)"
        many = " ".join(twice.replace("y =", f"y{i} =") for i in range(40))
        refused(with_functions([f"{call} y = Neg(r)", f"{many} {twice}"]), "more than 1,000,000 nodes")

    def test_nested_functions(self):
        bodies = [f"y = local.F{i + 1}(x)" for i in range(2000)]
        refused(with_functions([*bodies, "y = Neg(x)"]), "nested more than 32 deep")

    def test_nested_subgraphs(self):
        model = graph("y = Neg(x)")
        inner = model.graph
        for _ in range(60):
            inner = inner.node.add(op_type="If").attribute.add(name="then_branch").g
            inner.name = "branch"
        refused(model, "nested")

    @pytest.mark.parametrize("double", ["Concat <axis = 0> (a{0}, a{0})", "Tile(a{0}, two)"])
    def test_constants_that_double(self, monkeypatch, double):
        monkeypatch.setattr(folding, "MOST_FOLDED_BYTES", 1 << 22)
        nodes = " ".join(f"a{i + 1} = {double.format(i)}" for i in range(60))
        refused(graph(f"{nodes} s = ReduceSum(a60) y = Add(x, s)", a0=W, two=[2]), "limit")

    @pytest.mark.parametrize("output", ["Neg(wide)", "CumSum(wide, zero)"])
    def test_a_run_that_needs_absurd_memory(self, output):
        model = parse(
            f"g (float[1] x, int64[2] shape) => (float[N, M] y) {{ wide = Expand(x, shape) y = {output} }}",
            zero=0,
        )
        with stolon.load(model) as loaded:
            for shape in ([2**25, 2**25], [2**32, 2**32], [2**62, 4]):
                with pytest.raises(stolon.StolonError):
                    loaded.run({"x": X[:1], "shape": shape})
            assert loaded.run({"x": X[:1], "shape": [1, 2]})["y"].shape == (1, 2)


def save_with_external_weights(path, location):
    model = graph("y = Add(x, w)")
    weight = model.graph.initializer.add(name="w", dims=[3], data_type=onnx.TensorProto.FLOAT)
    weight.data_location = weight.EXTERNAL
    weight.external_data.add(key="location", value=location)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


class TestExternalData:
    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (None, "'w.bin', which is missing"),
            (b"", "too short"),
            (W.tobytes()[:-1], "too short"),
            (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ],
    )
    def test_bad_weights(self, tmp_path, content, cause):
        if content is not None:
            (tmp_path / "w.bin").write_bytes(content)
        refused(save_with_external_weights(tmp_path / "model.onnx", "w.bin"), cause)

    @pytest.mark.parametrize("location", ["", ".", "loop", "a\0b", "long" * 2000], ids=lambda x: repr(x[:8]))
    def test_locations_that_are_no_file(self, tmp_path, location):
        (tmp_path / "loop").symlink_to("loop")
        refused(save_with_external_weights(tmp_path / "model.onnx", location), "keeps weights in")

    @pytest.mark.parametrize("location", ["../w.bin", "a/../../w.bin", "{}/w.bin", "link", "up/w.bin"])
    def test_weights_stay_in_the_folder(self, tmp_path, location):
        W.tofile(tmp_path / "w.bin")
        path = save_with_external_weights(tmp_path / "model/model.onnx", location.format(tmp_path))
        (path.parent / "link").symlink_to("../w.bin")
        (path.parent / "up").symlink_to("..")
        refused(path, "outside its folder")

    @pytest.mark.parametrize("shared", [(), ("weights",), ("model", "weights")])
    def test_hugging_face_cache(self, tmp_path, shared):
        from huggingface_hub.utils import _shared_blobs as store

        blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0/onnx"
        save_with_external_weights(blobs / "model", "model.onnx_data")
        W.tofile(blobs / "weights")
        for digit, name in enumerate(shared):
            stored = store.shared_blob_path(tmp_path, str(digit) * 64)
            stored.parent.mkdir(parents=True)
            (blobs / name).rename(stored)
            (blobs / name).symlink_to("../.." / stored.relative_to(tmp_path))
            (store.shared_blobs_dir(tmp_path) / store.SHARED_BLOBS_MARKER_NAME).touch()
        snapshot.mkdir(parents=True)
        (snapshot / "model.onnx").symlink_to("../../../blobs/model")
        (snapshot / "model.onnx_data").symlink_to("../../../blobs/weights")
        assert_close(run_compiled(snapshot / "model.onnx", {"x": X}), [X + W])

        (blobs / "weights").unlink()
        W.tofile(tmp_path / "private")
        (blobs / "weights").symlink_to(tmp_path / "private")
        refused(snapshot / "model.onnx", "outside its folder")


def test_a_type_that_a_later_pass_cannot_take_is_blamed_on_its_node():
    model = parse("g (float8e4m3fn[3] x) => (float8e4m3fn[3] y) { y = Softmax(x) }")
    refused(model, "Softmax.*not defined for float8_e4m3fn")


def test_names_never_reach_generated_code():
    def hostile(name):
        return name and f"{name}\"\n}}\ndefine void @MARKER() {{ ret void }} ; %0 \\00 \0 '{{0}} é"

    model, feeds = copy.deepcopy(ORIGINALS["text"])
    expected = run_onnxruntime(model, feeds)
    for named in (model.graph, *model.graph.input, *model.graph.output, *model.graph.initializer):
        named.name = hostile(named.name)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = hostile("N")
    for node in model.graph.node:
        node.name = hostile(node.op_type)
        node.input[:], node.output[:] = list(map(hostile, node.input)), list(map(hostile, node.output))
    for _ in ("compiled", "cached"):
        assert_close(run_compiled(model, {hostile("x"): feeds["x"]}), expected)
    assembly = show_assembly(model, "*")
    assert "ret" in assembly
    assert "MARKER" not in assembly


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8", "uint64"])
@pytest.mark.parametrize("constant", [False, True], ids=["fed", "constant"])
def test_integer_division_does_not_trap(run, dtype, constant):
    lowest = np.iinfo(dtype).min
    a, b = np.array([7, lowest, 0, 7] * 9, dtype), np.array([0, -1, 0, 2] * 9).astype(dtype)
    inputs = f"{dtype}[N] a" if constant else f"{dtype}[N] a, {dtype}[N] b"
    model = parse(
        f"""g ({inputs}) => ({dtype}[N] q, {dtype}[N] m, {dtype}[N] r) {{
            q = Div(a, b)
            m = Mod(a, b)
            r = Mod <fmod = 1> (a, b)
        }}""",
        **({"b": b} if constant else {}),
    )
    remainders = np.array([0, 0, 0, 1] * 9, dtype)
    expected = [np.array([0, lowest, 0, 3] * 9, dtype), remainders, remainders]
    assert_close(run(model, {"a": a} if constant else {"a": a, "b": b}), expected)
