"""The features that test_pairs.py combines, on one small model.

A feature changes a `Trial`: its model, its options, or how it is driven. ONNX Runtime and NumPy give the
right answers, and each feature then shows that it took part.
"""

import gc
import json
import os
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

import stolon
from stolon.backends.cpu.target import runnable_targets
from tests.helpers.models import parse

_random = np.random.default_rng(0)
FLOATS = {f"w{i}": _random.standard_normal((128, 128), np.float32) / 11 for i in range(6)}
BYTES = {f"b{i}": _random.integers(-16, 17, (128, 128), np.int8) for i in range(3)}
NIBBLES = {"n0": _random.integers(0, 256, (128, 4, 16), np.uint8), "ns": np.full(512, 2**-6, np.float32)}
SCALARS = {"step": np.float32(2**-7), "coarse": np.float32(2**-5), "zero": np.int8(0), "nil": np.float32(0)}

# A model is a chain of these blocks, each from IN to OUT.
LAYERS = """
    [layer0] l0 = MatMul(IN, w0)  t0 = Tanh(l0)  [layer1] l1 = MatMul(t0, w1)  frozen = Tanh(l1)
    [layer2] l2 = MatMul(frozen, w2)  t2 = Tanh(l2)  [layer3] OUT = MatMul(t2, w3)"""
# Every scale is a power of two, so no engine's rounding tips a value over to the next integer.
DYNAMIC = """
    xq, xs, xz = DynamicQuantizeLinear(IN)  [bytes0] sums = MatMulInteger(xq, b0, xz)
    wide = Cast <to = 1> (sums)  scale = Mul(xs, step)  OUT = Mul(wide, scale)"""
QDQ = """
    q0q = QuantizeLinear(IN, coarse, zero)  q0d = DequantizeLinear(q0q, coarse, zero)
    b1d = DequantizeLinear(b1, step, zero)  [bytes1] q1 = MatMul(q0d, b1d)
    q1q = QuantizeLinear(q1, coarse, zero)  q1d = DequantizeLinear(q1q, coarse, zero)
    b2d = DequantizeLinear(b2, step, zero)  [bytes2] OUT = MatMul(q1d, b2d)"""
BRANCH = """
    total = ReduceSum <keepdims = 0> (x)  is_positive = Greater(total, nil)
    OUT = If(is_positive) <
        then_branch = yes () => (float[N,128] a) { [branch] a = MatMul(IN, w4) },
        else_branch = no () => (float[N,128] b) { b = Neg(IN) }>"""
LOOP = """
    OUT = Loop(turns, "", IN) <body = turn (int64 i, bool go, float[N,128] old) =>
        (bool on, float[N,128] new) { on = Identity(go)  [turn1] m = MatMul(old, w5)  new = Tanh(m) }>"""
PACKED = """
    [nibbles] OUT = com.microsoft.MatMulNBits <K = 128, N = 128, block_size = 32> (IN, n0, ns)"""
# It reads the model's own input, so that no engine's rounding sends a row down another branch.
TREES = """
    [trees] votes = ai.onnx.ml.TreeEnsembleRegressor <
        n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [5, 0, 0],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0],
        nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
        target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0],
        target_weights = [-0.5, 0.25]> (x)
    OUT = Add(IN, votes)"""

PLACED = "*[13]"  # layer1, layer3, bytes1 and turn1
HAS_BFLOAT16 = runnable_targets("bf16")[0].allows_bf16
TRAINED, RATE = ("w2", "w3"), 0.5


def build(blocks, output="y"):
    names = ["x", *(f"h{i}" for i in range(1, len(blocks))), "y"]
    nodes = "".join(x.replace("IN", names[i]).replace("OUT", names[i + 1]) for i, x in enumerate(blocks))
    used = {
        name: x
        for name, x in (FLOATS | BYTES | NIBBLES | SCALARS).items()
        if re.search(rf"\b{name}\b", nodes)
    }
    model = parse(f"pair (float[N,128] x, int64 turns) => (float[N,128] {output}) {{ {nodes} }}", **used)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    return model


def batch(number, rows):
    """The sums' signs alternate, and the range gives the dynamic quantiser a scale of 1/64."""
    x = np.random.default_rng(number).standard_normal((rows, 128), np.float32) + (-1) ** number / 4
    return {"x": x.clip(-2, 127 / 64), "turns": np.array(17 + number)}


BATCHES = [batch(0, 24), batch(1, 7), batch(2, 24)]
LARGEST = BATCHES[0]["x"]


@dataclass
class Trial:
    """What is loaded and how, and then what was seen of it."""

    features: set
    folder: Path
    blocks: list = field(default_factory=lambda: [LAYERS])
    options: dict = field(default_factory=lambda: {"threads": 1})
    summary: stolon.Summary = None
    readers: set = field(default_factory=set)  # the threads that asked for a batch
    deliverers: set = field(default_factory=set)  # and those that called back with a result
    events: list = field(default_factory=list)
    in_use_before: dict = field(default_factory=dict)  # a profile counts other tests' runtimes too

    def __contains__(self, feature):
        return feature in self.features or (feature is TRAINING and LORA in self.features)

    def without(self, *blocks):
        """The summary of a plain load, or of a plain trainer, whose model lacks those."""
        plain = Trial(self.features & {TRAINING, LORA, BFLOAT16}, self.folder)
        for feature in plain.features:
            feature.set_up(plain)
        with plain.load([block for block in self.blocks if block not in blocks]) as loaded:
            return self.describe(loaded)

    def tolerance(self, exact):
        """bfloat16 has three digits, of which a loop's many turns leave fewer."""
        return 0.2 if BFLOAT16 in self and HAS_BFLOAT16 else exact

    def load(self, blocks=None):
        model = build(blocks or self.blocks)
        if TRAINING in self:
            trainable = TRAINED if TRAINING in self.features else None
            return stolon.Trainer(model, "mse", stolon.SGD(lr=RATE), trainable=trainable, **self.options)
        return stolon.load(model, **self.options)

    def describe(self, loaded):
        return loaded.summary(dict.fromkeys(("x", "target") if TRAINING in self else ("x",), LARGEST.shape))

    def read(self, batches):
        for each in batches:
            self.readers.add(threading.current_thread())
            yield each

    @contextmanager
    def observed(self):
        if PROFILING not in self:
            yield
            return
        with stolon.profile(path := self.folder / "trace.json"):
            yield
        self.events = json.loads(path.read_text())["traceEvents"]

    def spans(self, category):
        return [event for event in self.events if event.get("cat") == category]

    def kernels(self, device=""):
        """Each once for every time that it ran."""
        spans = (x for x in self.spans("kernel") if x["args"].get("device", "cpu").startswith(device))
        return [x["name"] for x in spans for _ in range(x["args"].get("turns", 1))]


class Feature:
    """`took_part` is the evidence that it was active, and `shows` what a profile must have of it."""

    def __init__(self, name):
        self.name = name

    def set_up(self, trial):
        pass

    def took_part(self, trial):
        pass

    def shows(self, trial):
        pass


class MemoryLimit(Feature):
    def set_up(self, trial):
        """The least that the other features need, with room for the batches that wait."""
        with trial.load() as unlimited:
            least = trial.describe(unlimited).min_memory_bytes
        trial.options["memory_limit"] = least + 3 * LARGEST.nbytes * len({MAP, SUBMIT} & trial.features)
        gc.collect()
        for device in stolon.devices() if PROFILING in trial else ():
            name = "memory in use" if device.name == "cpu" else f"memory in use on {device}"
            trial.in_use_before[os.getpid(), name] = device.memory_stats().used

    def took_part(self, trial):
        assert "streams" in " ".join(trial.summary.fitting)

    def shows(self, trial):
        assert "read blocks" in {event["name"] for event in trial.spans("copy")}
        counts = [x for x in trial.events if x["name"].startswith("memory in use")]
        in_use = [x["args"]["bytes"] - trial.in_use_before.get((x["pid"], x["name"]), 0) for x in counts]
        assert 0 < max(in_use) <= trial.options["memory_limit"]


class Stages(Feature):
    def set_up(self, trial):
        trial.options["stages"] = 2

    def took_part(self, trial):
        assert len(trial.summary.stages) == 2

    def shows(self, trial):
        assert len({event["pid"] for event in trial.spans("kernel")}) == 2


class Rdma(Stages):
    """tests/distributed/test_rdma.py shows that the device carries the bytes."""

    def set_up(self, trial):
        trial.options |= {"stages": 2, "transport": "rdma"}


class OpenCl(Feature):
    def set_up(self, trial):
        trial.options["device"] = "opencl"

    def took_part(self, trial):
        assert all(stage.startswith("opencl") for stage in trial.summary.stages)
        assert trial.summary.copies >= 2

    def shows(self, trial):
        assert "layer2" in trial.kernels("opencl")


class Placement(Feature):
    def set_up(self, trial):
        trial.options["placement"] = {PLACED: "cpu" if OPENCL in trial else "opencl"}

    def took_part(self, trial):
        assert trial.summary.copies >= 4  # there and back, for two layers

    def shows(self, trial):
        placed = set(trial.kernels(trial.options["placement"][PLACED]))
        assert placed & {"layer0", "layer1", "layer2", "layer3"} == {"layer1", "layer3"}


class Map(Feature):
    def took_part(self, trial):
        assert trial.readers - {threading.current_thread()}

    def shows(self, trial):
        assert len(trial.spans("wait")) == len(BATCHES)


class Submit(Feature):
    def took_part(self, trial):
        assert trial.deliverers - {threading.current_thread()}

    def shows(self, trial):
        assert {event["tid"] for event in trial.spans("run")} - {threading.get_native_id()}


class Training(Feature):
    def shows(self, trial):
        assert any("gradient" in name for name in trial.kernels())


class Profiling(Feature):
    def took_part(self, trial):
        assert trial.kernels().count("layer0") >= len(BATCHES)
        for feature in trial.features:
            feature.shows(trial)


class ControlFlow(Feature):
    def set_up(self, trial):
        trial.blocks[-1:-1] = BRANCH, LOOP

    def took_part(self, trial):
        """The bodies' kernels are there, and native code or a GPU runs them."""
        assert trial.summary.kernels > trial.without(BRANCH, LOOP).kernels + 2
        is_native = not any(feature in trial for feature in (LIMIT, TRAINING, PLACEMENT))
        assert set(trial.summary.host_ops) <= (set() if is_native else {"If", "Loop"})

    def shows(self, trial):
        assert trial.kernels().count("branch") == 2
        assert trial.kernels().count("turn1") == sum(feeds["turns"] for feeds in BATCHES)


class Quantised(Feature):
    def set_up(self, trial):
        trial.blocks[:0] = DYNAMIC, QDQ

    def took_part(self, trial):
        """Its weights have stayed smaller than floats, and NumPy does none of its work."""
        added = trial.summary.weight_bytes - trial.without(DYNAMIC, QDQ).weight_bytes
        assert 0 < added < 3 * sum(weight.size for weight in BYTES.values())
        assert set(trial.summary.host_ops) <= {"If", "Loop"}

    def shows(self, trial):
        assert {"bytes0", "bytes1", "bytes2"} <= set(trial.kernels())


class PackedWeights(Feature):
    def set_up(self, trial):
        trial.blocks.insert(0, PACKED)

    def took_part(self, trial):
        added = trial.summary.weight_bytes - trial.without(PACKED).weight_bytes
        assert 0 < added < 2 * NIBBLES["n0"].nbytes

    def shows(self, trial):
        assert "nibbles" in trial.kernels()


class Trees(Feature):
    def set_up(self, trial):
        trial.blocks.insert(0, TREES)

    def took_part(self, trial):
        assert trial.summary.kernels > trial.without(TREES).kernels

    def shows(self, trial):
        assert "trees" in trial.kernels("cpu")


class Bfloat16(Feature):
    """Most processors gain nothing from it, and then it changes nothing."""

    def set_up(self, trial):
        trial.options["precision"] = "bf16"


class Lora(Training):
    def set_up(self, trial):
        trial.options["lora"] = stolon.LoRA(targets=["layer1"], rank=4)


# In the order in which they are set up.
FEATURES = [
    STAGES := Stages("stages"),
    RDMA := Rdma("RDMA"),
    OPENCL := OpenCl("OpenCL"),
    PLACEMENT := Placement("placement"),
    MAP := Map("map"),
    SUBMIT := Submit("submit"),
    TRAINING := Training("training"),
    LORA := Lora("LoRA"),
    BFLOAT16 := Bfloat16("bfloat16"),
    PROFILING := Profiling("profiling"),
    CONTROL_FLOW := ControlFlow("control flow"),
    TREE_ENSEMBLE := Trees("trees"),
    PACKED_WEIGHTS := PackedWeights("packed weights"),
    QUANTISED := Quantised("quantised"),
    DROP_IN := Feature("drop-in"),
    GENERATION := Feature("generation"),
    LIMIT := MemoryLimit("memory limit"),
]


def set_up(features, folder):
    trial = Trial(set(features), folder)
    for feature in sorted(features, key=FEATURES.index):
        feature.set_up(trial)
    return trial


def label(features):
    return " + ".join(sorted(feature.name for feature in features))
