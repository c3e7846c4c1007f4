"""Which device each step of a program is on, and what is copied between them. No GPU is needed."""

import re
from collections import Counter

import numpy as np
import pytest

from stolon import InputError
from stolon.backends.cpu.target import runnable_targets
from stolon.backends.gpu.target import GpuTarget, Placement
from stolon.core.ports import Port
from stolon.frontend.model_file import ModelFile
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.program.objective import Objective
from stolon.program.program import LOOKUP, Copy, HostCall, Segment, Specialisation
from stolon.storage.source import Source
from stolon.train.losses.named import OnOutput
from tests.helpers.models import parse
from tests.helpers.random_graphs import Sketch
from tests.helpers.random_steps import STEPS

GPU, OTHER = "opencl:0", "opencl:1"


def compiler(model, device=GPU, overrides=None, has_float64=True, objective=None):
    gpus = tuple((name, GpuTarget("opencl", has_float64=has_float64)) for name in (GPU, OTHER))
    placement = Placement(device, tuple((overrides or {}).items()), gpus)
    return OnnxCompiler(Source(model.SerializeToString()), objective=objective, placement=placement)


def compiled(model, *args, **options):
    specialisation = Specialisation({})
    program = compiler(model, *args, **options).compile(
        specialisation, runnable_targets()[0], np.size, lambda *_: None
    )
    check_devices(program)
    return program


def check_devices(program):
    """Each step touches only its own device's memory, once that is filled, and nothing is copied twice."""
    slots, inputs = program.slots, range(len(program.signature.inputs))
    filled = {*inputs, *(number for number, slot in enumerate(slots) if slot.weight is not None)}
    assert all(slots[number].device == "cpu" for number in inputs)
    for step in program.steps:
        assert filled.issuperset(step.reads)
        filled.update(step.creates)
        if isinstance(step, Segment):
            assert {slots[x].device for launch in step.launches for x in launch.slots} <= {step.device}
            assert step.device == "cpu" or (step.scratch == (0,) and step.device in program.gpu_code)
        elif isinstance(step, HostCall):
            assert {slots[x].device for x in (*step.reads, *step.creates)} <= {"cpu"}
        else:
            source, destination = slots[step.source], slots[step.destination]
            assert source.device != destination.device
            assert destination._replace(device=source.device) == source
            assert source.weight is None
    assert set(Counter((x.source, slots[x.destination].device) for x in copies(program)).values()) <= {1}


def copies(program):
    return [step for step in program.steps if isinstance(step, Copy)]


def outline(program):
    def describe(step):
        if isinstance(step, Copy):
            return f"{program.slots[step.source].device} > {program.slots[step.destination].device}"
        return step.device if isinstance(step, Segment) else step.op

    return [describe(step) for step in program.steps]


def nodes_on(program, device):
    segments = (step for step in program.steps if isinstance(step, Segment) and step.device == device)
    return {launch.origin.name for segment in segments for launch in segment.launches}


def output_devices(program):
    return [program.slots[output.slot].device for output in program.outputs]


UP, DOWN = f"cpu > {GPU}", f"{GPU} > cpu"
WEIGHT = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)
LAYERS = parse(
    """g (float[n,8] x, float[n,8] late) => (float[n,8] y) {
        a = MatMul(x, w)  b = LogSoftmax(a)  c = MatMul(b, w)  y = Add(c, late)
    }""",
    w=WEIGHT,
)


def test_a_model_on_one_gpu_is_one_segment_after_the_copies_of_its_inputs():
    program = compiled(LAYERS)
    assert outline(program) == [UP, UP, GPU]
    assert (output_devices(program), program.objects, list(program.gpu_code)) == ([GPU], (), [GPU])


def test_the_first_glob_that_matches_wins():
    program = compiled(LAYERS, "cpu", {"b": OTHER, "[ab]": GPU})
    assert outline(program) == [UP, GPU, f"{GPU} > {OTHER}", OTHER, f"{OTHER} > cpu", "cpu"]
    assert [nodes_on(program, device) for device in (GPU, OTHER, "cpu")] == [{"a"}, {"b"}, {"c"}]


def test_a_glob_that_matches_nothing_is_refused():
    with pytest.raises(InputError, match=r"'layer\*' matches no node"):
        compiler(LAYERS, overrides={"layer*": "cpu"})


def test_a_glob_may_name_a_node_that_is_folded_away_or_in_a_subgraph():
    model = parse(
        """g (float[n] x, bool c) => (float[n] y) {
            same = Identity(x)
            y = If(c) <then_branch = t () => (float[n] p) { p = Neg(same) },
                       else_branch = e () => (float[n] q) { q = Abs(same) }>
        }"""
    )
    assert outline(compiled(model, overrides={"same": "cpu", "q": "cpu"})) == ["bind", UP, GPU]


def test_a_weight_has_a_slot_on_each_device_that_reads_it():
    model = parse("g (float[8,8] x) => (float[8,8] y) { a = Add(x, w)  y = Mul(a, w) }", w=WEIGHT)
    program = compiled(model, overrides={"y": "cpu"})
    assert outline(program) == [UP, GPU, DOWN, "cpu"]
    assert [slot.device for slot in program.slots if slot.weight is not None] == [GPU, "cpu"]


def test_sizes_and_counters_are_never_copied():
    model = parse(
        """g (int64[n] x) => (int64[n] y) {
            shape = Shape(x)  n = Squeeze(shape)  count = Range(zero, n, one)
            a = Add(x, count)  b = Add(a, shape)  c = Mul(b, count)  y = Mul(c, shape)
        }""",
        zero=0,
        one=1,
    )
    assert outline(compiled(model, overrides={"[cy]": "cpu"})) == [UP, GPU, DOWN, "cpu"]


def test_a_value_crosses_once_for_all_its_readers_and_their_views():
    model = parse(
        """g (float[8,8] x) => (float[8,8] p, float[8,8] q, float r) {
            a = Exp(x)  t = Transpose(a)  p = Sin(a)  q = MatMul(t, a)  r = Det(a)
        }"""
    )
    program = compiled(model, overrides={"[pq]": "cpu"})
    assert outline(program).count(DOWN) == 1
    assert copies(program)[-1].origin.name == "p"


def test_a_view_of_an_input_goes_to_its_readers():
    model = parse(
        "g (float[4,8] x) => (float[32] y) { t = Transpose(x)  f = Reshape(t, s)  y = Exp(f) }", s=[32]
    )
    assert outline(compiled(model, overrides={"y": "cpu"})) == ["cpu"]
    assert outline(compiled(model, "cpu", {"y": GPU})) == [UP, GPU]


def test_no_value_travels_just_to_be_viewed():
    model = parse("g (float[4,8] x) => (float[8,4] y) { a = Exp(x)  t = Transpose(a)  y = Sin(t) }")
    assert outline(compiled(model, "cpu", {"t": GPU})) == ["cpu"]


@pytest.mark.parametrize("where", ["cpu", GPU])
def test_a_broadcast_is_copied_before_it_is_expanded(where):
    model = parse(
        "g (float[8] x, float[64,8] z) => (float[64,8] y) { a = Exp(x)  e = Expand(a, s)  y = Add(e, z) }",
        s=[64, 8],
    )
    program = compiled(model, "cpu", {"a": GPU, "e": where})
    assert [program.slots[copy.source].size for copy in copies(program)] == [8, 8]


def test_only_the_part_that_was_sliced_is_copied():
    model = parse(
        "g (float[64,8] x) => (float[2,8] y) { a = Softmax(x)  s = Slice(a, from, to)  y = Exp(s) }",
        **{"from": [3], "to": [5]},
    )
    program = compiled(model, overrides={"y": "cpu"})
    assert program.slots[copies(program)[-1].source].size == 16


def test_a_copy_keeps_channels_last():
    model = parse(
        "g (float[1,16,6,6] x) => (float[1,16,1,1] y) { a = Conv(x, w)  y = Conv(a, v) }",
        w=np.ones((16, 16, 3, 3), np.float32),
        v=np.ones((16, 16, 4, 4), np.float32),
    )
    first, copy, second = compiled(model, "cpu", {"y": GPU}).steps
    assert (first.launches[-1].origin.name, first.launches[-1].writes) == ("a", (copy.source,))
    assert second.launches[0].family == "conv"


def test_a_look_at_an_input_comes_before_the_copies_and_needs_none():
    model = parse("g (float[n] x, int64[2] s) => (float[a,b] y) { r = Reshape(x, s)  y = Exp(r) }")
    assert outline(compiled(model))[0] == "bind"
    assert 1 not in {copy.source for copy in copies(compiled(model))}


@pytest.mark.parametrize(
    ("nodes", "steps"), [("b = Det(a)", [DOWN, "determinant", UP, GPU]), ("v, b = TopK(a, k)", [])]
)
def test_only_what_gpus_have_no_kernel_for_stays_on_the_cpu(nodes, steps):
    text = f"g (float[n,n] x) => (float z) {{ a = Exp(x)  {nodes}  y = Cast<to=1>(b)  z = Neg(y) }}"
    model = parse(text, k=[2])
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert outline(compiled(model)) == [UP, GPU, *steps]


@pytest.mark.parametrize(("has_float64", "steps"), [(True, [UP, GPU]), (False, ["cpu", UP, GPU])])
def test_float64_goes_to_the_cpu_if_the_gpu_lacks_it(has_float64, steps):
    model = parse("g (double[n] x) => (float[n] y) { a = Exp(x)  b = Cast<to=1>(a)  y = Sin(b) }")
    assert outline(compiled(model, has_float64=has_float64)) == steps


def test_outputs_that_are_inputs_or_constants_stay_on_the_cpu():
    model = parse(
        """g (float[8] x) => (float[8] same, float[8,8] large, float small, float[8] y) {
            same = Identity(x)  large = Identity(w)  small = Identity(one)  y = Add(x, one)
        }""",
        w=WEIGHT,
        one=np.float32(1),
    )
    program = compiled(model)
    assert (outline(program), output_devices(program)) == ([UP, GPU], ["cpu", "cpu", "cpu", GPU])


def test_an_elementwise_graph_is_one_kernel_only_on_one_device():
    model = parse("g (float[n] x) => (float[n] a, float[n] b) { a = Exp(x)  b = Sin(a) }")
    assert len(compiled(model).steps[-1].launches) == 1
    assert output_devices(compiled(model, overrides={"b": "cpu"})) == [GPU, "cpu"]


def test_a_recurrence_repeats_its_launches_on_the_gpu():
    model = parse(
        "g (float[t,1,8] x) => (float[t,1,1,8] y) { y = RNN<hidden_size=8>(x, w, w) }", w=WEIGHT[None]
    )
    program = compiled(model)
    assert outline(program) == [UP, GPU]
    assert len(program.steps[-1].repeats) == 1


def test_a_large_table_is_looked_up_in_a_launch_of_its_own():
    model = parse(
        "g (int64[n] i) => (float[n,64] y) { rows = Gather(table, i)  y = Exp(rows) }",
        table=np.zeros((1 << 13, 64), np.float32),
    )
    assert [launch.family for launch in compiled(model).steps[-1].launches] == [LOOKUP, "pointwise"]


def test_a_gradient_follows_its_forward_node():
    single, whole = np.dtype(np.float32), np.dtype(np.int64)
    feeds, weights = (
        ModelFile(Source(LAYERS.SerializeToString())).signature().inputs,
        (Port("w", single, (8, 8)),),
    )
    objective = Objective(OnOutput(None, "y"), ("y",), feeds, (), Port("seed", whole, (2,)), weights)
    program = compiled(LAYERS, overrides={"c": "cpu"}, objective=objective)
    assert "c (gradient)" in nodes_on(program, "cpu") - nodes_on(program, GPU)
    assert "a (gradient)" in nodes_on(program, GPU) - nodes_on(program, "cpu")


def test_the_listing_of_a_gpu_kernel_is_its_source():
    listing = compiler(LAYERS).assembly(runnable_targets()[0], "a")
    assert re.findall(r"^KERNEL\(\d+\) ([a-z]+)_", listing, re.MULTILINE) == ["dot"]


@pytest.mark.parametrize("seed", range(20))
def test_random_placements_give_sound_programs(seed):
    sketch = Sketch(seed, STEPS)
    model, devices = sketch.model(), ("cpu", GPU, OTHER)
    overrides = {node.name: sketch.pick(devices) for node in model.graph.node}
    program = compiled(model, sketch.pick(devices), overrides, has_float64=sketch.chance())
    read = {slot for step in program.steps for slot in step.reads}
    assert read.issuperset(copy.destination for copy in copies(program))
