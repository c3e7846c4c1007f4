"""Stage models, run one after another in this process, against the whole model."""

import json
import os
from contextlib import ExitStack, contextmanager

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import stolon
from stolon.cli.app import app
from stolon.core.errors import InputError, ModelError
from stolon.distributed.partition.split import partition
from stolon.program.stages import OWNER
from stolon.runtime.calls.feeds import check_shapes
from stolon.storage.source import Source
from tests.helpers.models import assert_close, parse, run_interpreter
from tests.helpers.random_graphs import Sketch, assert_agree
from tests.helpers.random_steps import STEPS

GRAPHS = int(os.environ.get("STOLON_RANDOM_SPLITS", "30"))
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def split_of(model, count, **options):
    return partition(Source(model.SerializeToString()), count, **options)


def proto_of(stage):
    _, content = next(stage.files())
    return onnx.ModelProto.FromString(b"".join(content))


def between_stages(split):
    return {(x.name, x.source, x.destination) for x in split.edges if OWNER not in (x.source, x.destination)}


def run_stages(split, feeds, run_stage):
    """Each stage sees only what its edges bring, and each tensor is held to its edge's port."""
    made = {OWNER: feeds}

    def arrivals(destination):
        edges = [edge for edge in split.edges if edge.destination == destination]
        arrays = {edge.name: np.asarray(made[edge.source][edge.name]) for edge in edges}
        assert [edge.port.dtype for edge in edges] == [array.dtype for array in arrays.values()]
        check_shapes([edge.port for edge in edges], [array.shape for array in arrays.values()])
        return arrays

    for stage in split.stages:
        made[stage.index] = run_stage(stage, arrivals(stage.index))
    results = arrivals(OWNER)
    return [results[port.name] for port in split.signature.outputs]


def interpreted(stage, feeds):
    proto, weights = proto_of(stage), b"".join(piece for _, x in list(stage.files())[1:] for piece in x)
    for tensor in filter(onnx.external_data_helper.uses_external_data, proto.graph.initializer):
        place = onnx.external_data_helper.ExternalDataInfo(tensor)
        tensor.raw_data, tensor.data_location = weights[place.offset :][: place.length], tensor.DEFAULT
    return dict(zip((x.name for x in proto.graph.output), run_interpreter(proto, feeds), strict=True))


@contextmanager
def loaded(split, folder, **options):
    with ExitStack() as stack:
        models = []
        for stage in split.stages:
            (home := folder / str(stage.index)).mkdir()
            paths = []
            for name, content in stage.files():
                paths.append(home / name)
                paths[-1].write_bytes(b"".join(content))
            models.append(stack.enter_context(stolon.load(paths[0], threads=1, **options)))
        yield models


def run_loaded(split, models, feeds):
    return run_stages(split, feeds, lambda stage, inputs: models[stage.index].run(inputs))


def check(model, count, *runs):
    split = split_of(model, count)
    for feeds in runs:
        assert_close(run_stages(split, feeds, interpreted), run_interpreter(model, feeds))
    return split


def layers(count, width=160, table=0):
    """Products with a bias and an activation, perhaps after an embedding of `table` rows."""
    body = " ".join(
        f"p{i} = MatMul(h{i}, w{i}) b{i} = Add(p{i}, bias) h{i + 1} = Relu(b{i})" for i in range(count)
    )
    weights = {f"w{i}": noise(width, width) / 8 for i in range(count)} | {"bias": noise(width)}
    if table:
        body, weights["table"] = f"h0 = Gather(table, ids) {body}", noise(table, width)
    declared = "int64[batch, n] ids" if table else f"float[batch, n, {width}] h0"
    return parse(f"g ({declared}) => (float[batch, n, {width}] h{count}) {{ {body} }}", **weights)


# Where the cuts go


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_equal_layers_are_shared_evenly_and_keep_their_epilogues(count):
    split, each = split_of(layers(6), count), 6 // count
    assert between_stages(split) == {(f"h{each * i}", i - 1, i) for i in range(1, count)}
    for stage in split.stages:
        own = {f"w{each * stage.index + i}" for i in range(each)}
        assert {x.name for x in proto_of(stage).graph.initializer} == {*own, "bias"}
        assert stage.weight_bytes == 4 * 160 * (160 * each + 1)


def test_a_limit_moves_the_cut_until_the_weights_fit():
    model, layer = layers(6, table=960), 4 * 160 * 160
    assert split_of(model, 2).stages[0].weight_bytes // layer == 9
    assert split_of(model, 2, memory_limit=100 * layer).stages[0].weight_bytes // layer == 9
    assert split_of(model, 2, memory_limit=9 * layer).stages[0].weight_bytes // layer == 7
    assert split_of(model, 2, memory_limit=layer).stages[0].weight_bytes // layer == 6


def test_a_weight_that_a_stage_uses_often_counts_once():
    body = " ".join(f"h{i + 1} = MatMul(h{i}, {'shared' if i < 4 else f'w{i}'})" for i in range(8))
    weights = {name: noise(256, 256) for name in ("shared", "w4", "w5", "w6", "w7")}
    model = parse(f"g (float[1, 256] h0) => (float[1, 256] h8) {{ {body} }}", **weights)
    split = split_of(model, 2, memory_limit=4 * 4 * 256 * 256)
    assert between_stages(split) == {("h5", 0, 1)}


def test_the_cut_is_where_little_crosses():
    model = parse(
        """g (float[256, 64] x) => (float[256, 64] y) {
            wide = MatMul(x, a) narrow = MatMul(wide, b) again = MatMul(narrow, c) y = MatMul(again, d)
        }""",
        a=noise(64, 512),
        b=noise(512, 4),
        c=noise(4, 512),
        d=noise(512, 64),
    )
    assert between_stages(split_of(model, 2)) == {("narrow", 0, 1)}


def test_a_long_model_is_split_evenly():
    body = " ".join(f"h{i + 1} = MatMul(h{i}, w)" for i in range(1200))
    model = parse(f"g (float[64, 64] h0) => (float[64, 64] h1200) {{ {body} }}", w=noise(64, 64))
    assert all(abs(stage.nodes - 300) < 10 for stage in split_of(model, 4).stages)


def test_shapes_change_the_estimates_and_not_the_cuts():
    model = layers(4)
    typical, large = split_of(model, 2), split_of(model, 2, shapes={"h0": (8, 100, 160)})
    assert large.edges == typical.edges
    assert [stage.bytes_out for stage in large.stages] == [8 * 100 * 160 * 4] * 2
    assert large.stages[0].seconds > 10 * typical.stages[0].seconds


# What crosses


def test_skip_edges_go_straight_and_dead_nodes_go_nowhere():
    model = parse("""g (float[n] x, float[n] late, float[n] unread) => (float[n] y, float[n] a) {
        a = Exp(x) dead = Neg(unread) b = Sin(a) y = Sum(a, b, late)
    }""")
    split = check(model, 3, {name: noise(3) for name in ("x", "late", "unread")})
    assert [(x.name, x.source, x.destination) for x in split.edges] == [
        *[("x", OWNER, 0), ("a", 0, 1), ("a", 0, 2), ("b", 1, 2), ("late", OWNER, 2)],
        *[("y", 2, OWNER), ("a", 0, OWNER)],
    ]
    assert [edge.number for edge in split.edges] == list(range(7))


@pytest.mark.parametrize("opset", [7, 21])
def test_a_shape_crosses_as_an_empty_tensor_and_stays_symbolic(opset, tmp_path):
    model = parse(
        """g (float[a, b, 4] x) => (float[a, b, 4] y, int64 count) {
            shape = Shape(x) e = Exp(x) flat = Flatten<axis = 2>(e) count = Size(e)
            p = MatMul(flat, w) q = MatMul(p, w) y = Reshape(q, shape)
        }""",
        opset,
        w=noise(4, 4),
    )
    split = split_of(model, 5)
    assert {("shape of x", 0, 4), ("shape of e", 0, 4)} < between_stages(split)
    with loaded(split, tmp_path) as models:
        for shape in (2, 3, 4), (5, 1, 4), (1, 7, 4):
            feeds = {"x": noise(*shape)}
            assert models[0].run(feeds)["shape of x"].shape == (0, *shape)
            assert_close(run_loaded(split, models, feeds), run_interpreter(model, feeds))
        for stage in models:
            (variant,) = stage._variants()._executables
            assert len(variant.program.steps) <= 1  # no sizes are read from data


def test_stages_with_packed_shapes_run_in_slices_under_a_limit(tmp_path):
    model = parse(
        """g (float[a, b, 16] x) => (float[a, b, 16] y) {
            shape = Shape(x) wide = MatMul(x, up) h = MatMul(wide, down) flat = Flatten<axis = 2>(h)
            again = MatMul(flat, up) rows = MatMul(again, down) y = Reshape(rows, shape)
        }""",
        up=noise(16, 1024),
        down=noise(1024, 16),
    )
    split, feeds = split_of(model, 2), {"x": noise(64, 32, 16)}
    assert between_stages(split) == {("h", 0, 1), ("shape of x", 0, 1)}
    with loaded(split, tmp_path, memory_limit="2MiB") as models:  # each wide tensor has 8 MiB
        assert_close(run_loaded(split, models, feeds), run_interpreter(model, feeds))


def test_an_input_that_is_only_measured_is_sent_once():
    model = parse("""g (float[n] x, float[a, b] like) => (float[a, b] y) {
        shape = Shape(like) h = Reshape(x, shape) flat = Flatten<axis = 0>(h) y = Reshape(flat, shape)
    }""")
    split = check(model, 3, {"x": noise(6), "like": noise(2, 3)})
    assert [edge.destination for edge in split.edges if edge.name == "like"] == [0]
    assert ("shape of like", 0, 2) in between_stages(split)


def test_constants_are_repeated_and_random_numbers_are_not():
    model = parse(
        """g (float[4] x) => (float[4] y) {
            c = Exp(w) r = RandomUniform<shape = [4]>() a = Sum(x, r, c) b = Sub(a, r) y = Sub(b, c)
        }""",
        w=noise(4),
    )
    split = split_of(model, 4)
    assert {name for name, *_ in between_stages(split)} == {"r", "a", "b"}
    x = noise(4)
    assert_close(run_stages(split, {"x": x}, interpreted), [x])


def test_outputs_that_are_inputs_or_constants_or_have_no_type():
    model = parse(
        "g (float[n] x, float[2] w) => (float[n] x, float[2] w, float[n] y) { h = Exp(x) y = Neg(h) }",
        w=noise(2),
    )
    model.graph.output.add(name="h")
    split = check(model, 2, {"x": noise(3)})
    assert split.signature.outputs[-1].dtype == np.float32
    assert [port.name for port in split.signature.overridable] == ["w"]


@pytest.mark.parametrize("external", [False, True])
def test_large_weights_are_streamed_beside_the_model(external, tmp_path):
    model, path, feeds = layers(4, width=131), tmp_path / "whole.onnx", {"h0": noise(1, 2, 131)}
    expected = run_interpreter(model, feeds)
    onnx.save(model, path, save_as_external_data=external, size_threshold=0)
    split = partition(Source(path), 2)
    for stage in split.stages:
        graph, weights = (sum(map(len, content)) for _, content in stage.files())
        assert graph < 2000
        assert abs(weights - stage.weight_bytes) < 1000
    with loaded(split, tmp_path) as models:
        assert_close(run_loaded(split, models, feeds), expected)


def test_weights_in_nodes_and_sparse_ones_go_along(tmp_path):
    model = parse("""g (float[n, 2] x) => (float[n, 2] y) {
        h = Add(x, sparse) held = Constant<value = float[2] {2, 3}>() y = Mul(h, held)
    }""")
    values, indices = (onnx.numpy_helper.from_array(x, "sparse") for x in (np.float32([5]), np.int64([1])))
    model.graph.sparse_initializer.add(values=values, indices=indices, dims=[2])
    model.graph.node[1].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([2, 3])))
    path, x = tmp_path / "whole.onnx", noise(3, 2)
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    split = partition(Source(path), 2)
    assert [len(list(stage.files())) for stage in split.stages] == [1, 2]
    with loaded(split, tmp_path) as models:
        assert_close(run_loaded(split, models, {"x": x}), [(x + np.float32([0, 5])) * np.float32([2, 3])])


# Wrong guesses


def test_a_guessed_rank_or_size_may_be_wrong(tmp_path):
    model = parse("""g (float[a, b] x, int64[1] stop) => (float[] y) {
        cut = Slice(x, zero, stop) squeezed = Squeeze(cut) e = Exp(squeezed) y = Neg(e)
    }""", zero=[0])  # fmt: skip
    split = split_of(model, 4)
    with loaded(split, tmp_path) as models:
        for shape, stop in ((4, 3), 2), ((4, 3), 1), ((4, 1), 1), ((2, 5), 2):
            feeds = {"x": noise(*shape), "stop": np.array([stop])}
            assert_close(run_loaded(split, models, feeds), run_interpreter(model, feeds))


def test_sizes_that_share_a_name_may_differ():
    model = parse("""g (float[n] x, float[n] z) => (float[m] y) {
        a = Exp(x) b = Exp(z) y = Concat<axis = 0>(a, b)
    }""")
    check(model, 3, {"x": noise(2), "z": noise(2)}, {"x": noise(2), "z": noise(5)})


def test_a_guess_that_makes_a_stage_senseless_waits_for_a_run():
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { h = Exp(x) y = MatMul(h, w) }", w=noise(4, 4))
    stage, h = proto_of(split_of(model, 2).stages[1]), noise(2, 4)
    stage.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 5
    with stolon.load(stage, threads=1) as second:
        assert_close(
            second.run({"h": h}).values(), [h @ onnx.numpy_helper.to_array(stage.graph.initializer[0])]
        )


def test_a_model_that_needs_a_run_to_be_lowered():
    model = parse("""g (float[] x, int64[k] shape) => (float[] y) {
        e = Exp(x) r = Reshape(e, shape) found = NonZero(r) y = Cast<to = 1>(found)
    }""")
    runs = {"x": noise(6), "shape": np.array([2, 3])}, {"x": noise(2, 2), "shape": np.array([4])}
    check(model, 4, *runs)


# Control flow, functions and containers


def test_subgraphs_capture_across_stages():
    model = parse(
        """g (float[n] x, int64 trips) => (float[m] y) {
            a = Exp(x) total = ReduceSum<keepdims = 0>(x) positive = Less(zero, total)
            looped = Loop(trips, , x) <body = b (int64 i, bool go, float[n] s) => (bool on, float[n] t) {
                on = Identity(go) t = Add(s, a)
            }>
            chosen = If(positive) <
                then_branch = t () => (float[n] r) { r = Mul(looped, two) },
                else_branch = e () => (float[m] r) { r = Concat<axis = 0>(a, looped) }>
            y = Neg(chosen)
        }""",
        zero=np.float32(0),
        two=np.float32(2),
    )
    runs = [{"x": sign * abs(noise(3)), "trips": np.array(20)} for sign in (1, -1)]
    assert {("a", 0, 3), ("a", 0, 4), ("looped", 3, 4)} < between_stages(check(model, 6, *runs))


def test_functions_and_metadata_go_along():
    model = parse("""g (float[n] x) => (float[n] y) { h = com.microsoft.Twice(x) y = com.microsoft.Twice(h) }
        <domain: "com.microsoft", opset_import: ["": 21]> Twice (a) => (b) { b = Add(a, a) }""")
    onnx.helper.set_model_props(model, {"author": "me"})
    split = check(model, 2, {"x": noise(3)})
    assert [proto_of(stage).metadata_props[0].value for stage in split.stages] == ["me", "me"]


@pytest.mark.parametrize(
    "detour",
    [
        "boxed = SequenceConstruct(a, a) b = ConcatFromSequence<axis = 0>(boxed)",
        "maybe = Optional(a) same = Identity(maybe) b = OptionalGetElement(same)",
        "text = Cast<to = 8>(a) b = Cast<to = 1>(text)",
    ],
)
def test_only_numeric_tensors_cross(detour):
    model = parse(f"g (float[n] x) => (float[m] y) {{ a = Exp(x) {detour} y = Neg(b) }}")
    assert between_stages(check(model, 3, {"x": noise(3)})) == {("a", 0, 1), ("b", 1, 2)}
    with pytest.raises(InputError, match=r"into 4 stages.*at most 3"):
        split_of(model, 4)


@pytest.mark.parametrize(
    "text",
    [
        "g (string[n] odd) => (float[n] y) { h = Cast<to = 1>(odd) y = Neg(h) }",
        "g (float[n] x) => (seq(float[n]) odd) { h = Neg(x) odd = SequenceConstruct(h) }",
    ],
)
def test_other_inputs_and_outputs_are_refused(text):
    with pytest.raises(ModelError, match=r"only numeric tensors.*'odd'"):
        split_of(parse(text), 2)


def random_case(seed):
    """Also the most stages that the model can make."""
    sketch = Sketch(seed, STEPS)
    model, runs = sketch.model(), sketch.feeds if sketch.symbols else sketch.feeds[:1]
    return sketch, model, runs, max(1, split_of(model, 1).stages[0].nodes)


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_graph_cut_everywhere(seed):
    sketch, model, runs, most = random_case(seed)
    split = split_of(model, most)
    for number, feeds in enumerate(runs):
        outputs = run_stages(split, feeds, interpreted)
        assert_agree(sketch, outputs, run_interpreter(model, feeds), f"run {number}")


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(GRAPHS // 5))
def test_random_graph_in_compiled_stages(seed, tmp_path):
    sketch, model, runs, most = random_case(seed)
    split = split_of(model, min(most, sketch.between(2, 3)))
    with loaded(split, tmp_path) as models:
        for number, feeds in enumerate(runs):
            outputs = run_loaded(split, models, feeds)
            assert_agree(sketch, outputs, run_interpreter(model, feeds), f"run {number}")


def test_inspect_shows_the_stages_and_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(layers(4), path := tmp_path / "model.onnx")
    command = ["inspect", str(path), "--stages", "2", "--shape", "h0=2x10x160"]
    report = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    work = {"nodes": 6, "first_node": "p2", "last_node": "h4", "time_share": 0.5}
    assert report["stages"][1] == work | {
        "weight_bytes": 4 * 160 * 321,
        "bytes_in": 12800,
        "bytes_out": 12800,
    }
    assert report["edges"][1] == {"name": "h2", "source": 0, "destination": 1}
    assert "sends h2 to stage 1" in CliRunner().invoke(app, command).stdout
    assert not (tmp_path / "cache").exists()
