import numpy as np
import pytest

import stolon
from stolon.core.errors import InputError, ModelError, Timeout
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile
from stolon.ir.printer import render
from stolon.storage.source import Source
from tests.helpers.models import assert_close, run_compiled, run_onnxruntime
from tests.helpers.sketches import assert_agrees, outputs, sketch

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
every_operator = pytest.mark.parametrize("op", GATES)


def layer(op, options="", *, steps=5, batch=3, hidden=11, lengths=None, dtype=np.float32):
    """The node, its feeds and its weights, with every optional input."""
    rng, ways, width = np.random.default_rng(0), 1 + ("bidirectional" in options), GATES[op] * hidden

    def draw(*shape, scale=1):
        return (rng.standard_normal(shape) * scale).astype(dtype)

    feeds = {"x": draw(steps, batch, 7), "h": draw(ways, batch, hidden)}
    weights = {
        "w": draw(ways, width, 7, scale=0.4),
        "r": draw(ways, width, hidden, scale=0.5 / hidden**0.5),
        "b": draw(ways, 2 * width, scale=0.4),
    }
    if lengths is not None:
        feeds["n"] = np.int32(lengths)
    results, operands = "y, y1", "x, w, r, b, n, h" if "n" in feeds else 'x, w, r, b, "", h'
    if op == "LSTM":
        feeds["c"], weights["p"] = draw(ways, batch, hidden), draw(ways, 3 * hidden, scale=0.4)
        results, operands = f"{results}, y2", f"{operands}, c, p"
    attributes = ", ".join(filter(None, [f"hidden_size={hidden}", options]))
    return f"{results} = {op}<{attributes}>({operands})", feeds, weights


def check(run, op, options="", **sizes):
    nodes, feeds, weights = layer(op, options, **sizes)
    assert_agrees(run, nodes, feeds, **weights)


@pytest.mark.sweep
@every_operator
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [5, 0, 2]])
def test_directions_and_lengths(run, op, direction, lengths):
    check(run, op, f'direction="{direction}"', lengths=lengths)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("op", "options"),
    [
        *((op, "clip=0.4") for op in GATES),
        ("GRU", "linear_before_reset=1"),
        ("GRU", 'linear_before_reset=1, clip=0.4, direction="bidirectional"'),
        ("LSTM", "input_forget=1"),
        ("RNN", 'activations=["Relu", "Softplus"], direction="bidirectional"'),
        ("RNN", 'activations=["ThresholdedRelu"], activation_alpha=[0.3]'),
        ("GRU", 'activations=["HardSigmoid", "LeakyRelu"]'),
        (
            "LSTM",
            'activations=["HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "Affine"], '
            "activation_alpha=[0.3, 0.7, 1.2, 0.5], activation_beta=[0.4, 0.6, 0.1], "
            'direction="bidirectional"',
        ),
    ],
)
def test_attributes(run, op, options):
    check(run, op, options)


@every_operator
def test_weights_as_inputs(run, op):
    nodes, feeds, weights = layer(op, 'direction="bidirectional"')
    assert_agrees(run, nodes, feeds | weights)


def test_a_constant_sequence_and_no_optional_inputs(run):
    _, feeds, weights = layer("LSTM")
    nodes = 'y = LSTM<hidden_size=11, direction="reverse">(s, w, x)'
    assert_agrees(run, nodes, {"x": weights["r"]}, s=feeds["x"], w=weights["w"])


@every_operator
def test_batch_first(run, op):
    nodes, feeds, weights = layer(op, 'direction="bidirectional"', lengths=[5, 1, 2])
    y, *states = outputs(run_onnxruntime, nodes, feeds, **weights)
    swapped = {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in feeds.items()}
    actual = outputs(run, nodes.replace("<", "<layout=1, "), swapped, **weights)
    assert_close(actual, [np.moveaxis(y, 2, 0), *(state.swapaxes(0, 1) for state in states)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-5)])
def test_other_floats(run, dtype, tolerance):
    nodes, feeds, weights = layer("LSTM", dtype=dtype)
    single = [{name: x.astype(np.float32) for name, x in group.items()} for group in (feeds, weights)]
    expected = [y.astype(dtype) for y in outputs(run_onnxruntime, nodes, single[0], **single[1])]
    assert_close(outputs(run, nodes, feeds, **weights), expected, tolerance)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_no_steps_leave_the_states_as_they_were(run, direction):
    nodes, feeds, weights = layer("LSTM", f'direction="{direction}"', steps=0)
    expected = [np.empty((0, 1, 3, 11), np.float32), feeds["h"], feeds["c"]]
    assert_close(outputs(run, nodes, feeds, **weights), expected, tolerance=0)


@every_operator
def test_one_model_serves_all_sizes(op):
    nodes, feeds, weights = layer(op, 'direction="bidirectional"')
    model = sketch(nodes, feeds, **weights)
    with stolon.load(model, threads=2) as loaded:
        for steps, batch in [(5, 3), (1, 1), (40, 13), (2, 200)]:
            feeds = layer(op, 'direction="bidirectional"', steps=steps, batch=batch)[1]
            assert_close(list(loaded.run(feeds).values()), run_onnxruntime(model, feeds))
        assert not loaded.summary({name: x.shape for name, x in feeds.items()}).host_ops


def test_a_long_loop_resumes_and_can_time_out():
    nodes, feeds, weights = layer("LSTM", steps=200_000, batch=1, hidden=8)
    model = sketch(nodes, feeds, **weights)
    assert_close(run_compiled(model, feeds, threads=1), run_onnxruntime(model, feeds))
    with stolon.load(model, threads=1) as loaded, pytest.raises(Timeout):
        loaded.run(feeds, timeout=0.001)


@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_out_of_range(run, length):
    nodes, feeds, weights = layer("GRU", lengths=[1, length, 1])
    with pytest.raises(InputError, match="GRU"):
        outputs(run, nodes, feeds, **weights)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ('direction="sideways"', "direction cannot be"),
        ('activations=["Tanh"]', "needs 2 activations"),
        ('activations=["Tanh", "Cube"]', "no activation 'Cube'"),
    ],
)
def test_bad_attributes(run, options, error):
    nodes, feeds, weights = layer("GRU", options)
    with pytest.raises(ModelError, match=error):
        outputs(run, nodes, feeds, **weights)


@pytest.mark.sweep
@every_operator
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(1, 1, 1), (4, 1, 1), (1, 2, 3), (4, 2, 150)])
def test_static_sizes(run, op, steps, batch, hidden):
    nodes, feeds, weights = layer(op, 'direction="bidirectional"', steps=steps, batch=batch, hidden=hidden)
    model = sketch(nodes, feeds, **weights)
    for port in model.graph.input:
        for dim, size in zip(port.type.tensor_type.shape.dim, feeds[port.name].shape, strict=True):
            dim.dim_value = size
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))


def test_the_hidden_size_may_come_from_the_weights(run):
    nodes, feeds, weights = layer("LSTM")
    actual = outputs(run, nodes.replace("<hidden_size=11>", ""), feeds | weights)
    assert_close(actual, outputs(run_onnxruntime, nodes, feeds, **weights))


def test_an_empty_batch(run):
    nodes, feeds, weights = layer("GRU", batch=0)
    assert [y.shape for y in outputs(run, nodes, feeds, **weights)] == [(5, 1, 0, 11), (1, 0, 11)]


def test_the_printer_shows_the_body():
    nodes, feeds, weights = layer("RNN")
    file = ModelFile(Source(sketch(nodes, feeds, **weights).SerializeToString()))
    before, body = render(lower(file, file.signature().inputs)).split("= recur(")
    assert "tanh" in body
    assert "tanh" not in before
