"""From a model to its stages and the edges between them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import onnx

from stolon.core.dtypes import ABSENT, F32, OBJECT, is_half
from stolon.core.errors import ModelError
from stolon.core.ports import Port, Signature
from stolon.distributed.partition.analysis import Analysis
from stolon.distributed.partition.cuts import choose_cuts
from stolon.distributed.partition.dataflow import Dataflow
from stolon.distributed.partition.files import files_of
from stolon.distributed.partition.step_costs import step_costs
from stolon.frontend import fallback
from stolon.frontend.halves import OWN_DOMAIN, Rounding
from stolon.frontend.model_file import HINTED, ModelFile
from stolon.frontend.nodes import name_of, node_names
from stolon.ir.counters import COUNTER
from stolon.program.stages import OWNER, Edge, Split, Stage
from stolon.storage.source import Source


def partition(
    source: Source,
    count: int,
    memory_limit: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Split:
    """`memory_limit` is for each stage. The inputs' `shapes` are for the estimates, and move no cut."""
    model = ModelFile(source)
    model.open_weights()
    fallback.check_operators(model.proto)  # refuses unknown operators, all at once
    declared = model.signature(counted=True)
    _refuse_containers([*declared.inputs, *(port for port in declared.outputs if port.dtype != ABSENT)])
    analysis = Analysis(model, {})
    flow = Dataflow(model.proto, analysis)
    for name in flow.outputs:
        if not analysis.can_cross(name):
            raise ModelError(
                f"a model in stages gives only numeric tensors, and {name!r} is not known as one"
            )
    cuts = choose_cuts(step_costs(flow, analysis), count, memory_limit)
    plan = _Plan(model, analysis, flow, [flow.steps[start:end] for start, end in pairwise(cuts)])
    estimates = Analysis(model, shapes) if shapes else analysis
    stages = tuple(plan.stage(index, estimates) for index in range(count))
    return Split(_signature(declared, analysis), stages, tuple(plan.edges))


def _refuse_containers(ports: Sequence[Port]) -> None:
    for port in ports:
        if port.containers or port.dtype == OBJECT:
            raise ModelError(
                f"a model in stages takes and gives only numeric tensors, but {port.name!r} is {port}: "
                "load it with stages=1"
            )


def _signature(declared: Signature, analysis: Analysis) -> Signature:
    outputs = (
        replace(analysis.port(port.name), shape=None) if port.dtype == ABSENT else port
        for port in declared.outputs
    )
    return replace(declared, outputs=tuple(outputs))


class _Plan:
    def __init__(
        self, model: ModelFile, analysis: Analysis, flow: Dataflow, shares: Sequence[list[int]]
    ) -> None:
        self._model, self._analysis, self._flow, self._shares = model, analysis, flow, shares
        self._inputs = {port.name: port for port in model.signature().inputs}
        self._packed: dict[str, str] = {}  # for each packed shape, its tensor
        self._widened: dict[str, str] = {}  # for each stand-in of float32, its tensor of half floats
        self._rounding = Rounding(flow.nodes, flow.outputs)
        self.edges: list[Edge] = []

        makers = {
            name: stage for stage, steps in enumerate(shares) for i in steps for name in flow.nodes[i].output
        }
        last, leftovers = len(shares) - 1, [name for name in flow.outputs if name not in makers]
        self._needs = [flow.needs(x, leftovers if i == last else ()) for i, x in enumerate(shares)]
        holders = dict(makers)
        for stage, needs in enumerate(self._needs):
            for name in sorted(needs.tensors | needs.shapes):
                # The owner packs no shapes, so the first stage to measure an input gets all of it.
                if name in needs.tensors or name not in holders:
                    self._connect(
                        self._inputs.get(name) or self._crossing(name), makers.get(name, OWNER), stage
                    )
                    holders.setdefault(name, stage)
                else:
                    packed = self._alias("shape of", name, self._packed)
                    self._connect(Port(packed, F32, None), holders[name], stage)
        if model.signature(counted=True).counter:  # the owner counts the runs, since a worker may restart
            for stage in range(len(shares)):
                self._connect(COUNTER, OWNER, stage)
        for name in flow.outputs:
            self._connect(analysis.port(name), makers.get(name, last), OWNER)

    def stage(self, index: int, estimates: Analysis) -> Stage:
        flow, steps, needs = self._flow, self._shares[index], self._needs[index]
        names = [name_of(flow.nodes[step]) for step in steps] or [""]
        tensors = [edge for edge in self.edges if edge.name not in self._packed and edge.port != COUNTER]

        def nbytes(edge: Edge) -> int:
            return estimates.count(self._widened.get(edge.name, edge.name)) * edge.port.dtype.itemsize

        return Stage(
            index=index,
            nodes=len(steps),
            first_node=names[0],
            last_node=names[-1],
            weight_bytes=flow.weight_bytes(needs),
            seconds=sum(estimates.work[node].seconds for node in needs.nodes),
            bytes_in=sum(nbytes(edge) for edge in tensors if edge.destination == index),
            bytes_out=sum(nbytes(edge) for edge in tensors if edge.source == index),
            node_names=lambda: node_names(self._stage_model(index)),
            files=lambda: files_of(self._stage_model(index), self._model),
        )

    def _connect(self, port: Port, source: int, destination: int) -> None:
        self.edges.append(Edge(len(self.edges), port.name, source, destination, port))

    def _crossing(self, tensor: str) -> Port:
        """Half floats cross as the float32 that they are carried in."""
        port = self._analysis.port(tensor)
        if not is_half(port.dtype):
            return port
        return Port(self._alias("float32 of", tensor, self._widened), F32, port.shape)

    def _alias(self, prefix: str, tensor: str, aliases: dict[str, str]) -> str:
        name = f"{prefix} {tensor}"
        while name in self._analysis.types or aliases.setdefault(name, tensor) != tensor:
            name += "'"
        return name

    def _widening(self, alias: str) -> onnx.NodeProto:
        """A stage rounds what the whole model would, though the reader that asks for it is elsewhere."""
        tensor = self._widened[alias]
        if tensor in self._rounding.taken_in_16_bits:
            return onnx.helper.make_node("Cast", [tensor], [alias], to=onnx.TensorProto.FLOAT)
        return _own_node("Carry", tensor, alias, to=onnx.TensorProto.FLOAT)

    def _narrowing(self, alias: str) -> onnx.NodeProto:
        tensor = self._widened[alias]
        code = onnx.helper.np_dtype_to_tensor_dtype(self._analysis.port(tensor).dtype)
        return _own_node("Carry", alias, tensor, to=code)

    def _stage_model(self, index: int) -> onnx.ModelProto:
        whole, needs, packed = self._model.proto, self._needs[index], self._packed
        inputs = [edge.port for edge in self.edges if edge.destination == index]
        outputs = {edge.name: edge.port for edge in self.edges if edge.source == index}.values()
        unpacking = [_own_node("UnpackShape", x.name, packed[x.name]) for x in inputs if x.name in packed]
        packing = [_own_node("PackShape", packed[x.name], x.name) for x in outputs if x.name in packed]
        narrowing = [self._narrowing(x.name) for x in inputs if x.name in self._widened]
        widening = [self._widening(x.name) for x in outputs if x.name in self._widened]
        own = (self._flow.nodes[node] for node in sorted(needs.nodes))
        declared = {info.name: info for info in whole.graph.input}
        declared[COUNTER.name] = _value_info(COUNTER, COUNTER.shape)
        graph = onnx.GraphProto(
            name=whole.graph.name,
            node=[*unpacking, *narrowing, *own, *widening, *packing],
            input=[declared[port.name] if port.name in declared else self._hinted(port) for port in inputs],
            output=[_value_info(port, None) for port in outputs],
            initializer=[x for x in whole.graph.initializer if x.name in needs.initializers],
            sparse_initializer=[
                x for x in whole.graph.sparse_initializer if x.values.name in needs.initializers
            ],
        )
        rest = {x.name: value for x, value in whole.ListFields() if x.name not in ("graph", "training_info")}
        stage = onnx.ModelProto(graph=graph, **rest)
        if packing or unpacking or narrowing or widening:
            stage.opset_import.add(domain=OWN_DOMAIN, version=1)
        return stage

    def _hinted(self, port: Port) -> onnx.ValueInfoProto:
        shape = self._analysis.likely_shape((self._packed | self._widened).get(port.name, port.name))
        info = _value_info(port, (0, *shape) if shape is not None and port.name in self._packed else shape)
        info.type.denotation = HINTED
        return info


def _own_node(op_type: str, source: str, result: str, **attributes: Any) -> onnx.NodeProto:
    return onnx.helper.make_node(op_type, [source], [result], domain=OWN_DOMAIN, **attributes)


def _value_info(port: Port, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(port.dtype)
    return onnx.helper.make_tensor_value_info(port.name, code, shape)
