"""The least time that a case could take on this machine, if it were computed directly."""

import math
from typing import NamedTuple

import onnx

import stolon
from benchmarks.speed.ceilings import Ceilings
from stolon.cli.timing.engine import TimingJob
from stolon.cli.tools import time_kernels

MEANING = (
    "The floor is the longer of the model's products, computed directly at this machine's peak rate, and its "
    "weights, as the file stores them, read once at its memory bandwidth ({}); Winograd, 16-bit numbers and "
    "weights that stay in a cache can beat it."
)
INTEGER_PRODUCTS = {"MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"}


class Work(NamedTuple):
    float_operations: int
    integer_operations: int
    weight_bytes: int

    def floor(self, ceilings: Ceilings) -> float:
        computing = (
            self.float_operations / ceilings.float_operations
            + self.integer_operations / ceilings.integer_operations
        )
        return max(computing, self.weight_bytes / ceilings.bytes_read)


def count_work(job: TimingJob) -> Work:
    with stolon.load(job.model, **job.options) as model:
        kernels = time_kernels(model, job.feeds, runs=1)
    graph = onnx.load(job.model, load_external_data=False).graph
    dequantised = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    on_bytes = {node.name for node in graph.node if dequantised.issuperset(node.input[:2])}
    integers = sum(x.flops for x in kernels if x.operator in INTEGER_PRODUCTS or x.node in on_bytes)
    return Work(sum(kernel.flops for kernel in kernels) - integers, integers, _bytes_always_read(graph))


def _bytes_always_read(graph: onnx.GraphProto) -> int:
    """Leaves out tables from which only some rows are gathered, and whatever only a branch uses."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = node.attribute[0].t
    read = {name for node in graph.node for name in node.input[node.op_type == "Gather" :]}
    return sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for name, tensor in tensors.items()
        if name in read
    )
