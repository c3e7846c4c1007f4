"""The `onnx.backend` interface, which ONNX's conformance suite drives. The module itself is a backend too."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from stolon.api.load import load
from stolon.api.model import Model
from stolon.backends import discovery
from stolon.backends.cpu.device import Device
from stolon.core.errors import DeviceError, InputError

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._names = [port.name for port in model.outputs]
        self._outputs = base.namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the graph's order, or one array. Outputs go by position or by name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in self.model.inputs]
            if len(values) != len(names):
                raise InputError(f"the model takes the inputs {names}, but {len(values)} were given")
            inputs = dict(zip(names, values, strict=True))
        results = self.model.run(inputs, **kwargs)
        return self._outputs(*(results[name] for name in self._names))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        with suppress(DeviceError):
            return bool(_device(device))
        return False

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Takes the other options of `stolon.load`. `device` is "CPU", "CUDA[:N]" or "OPENCL[:N]"."""
        # ONNX's test runner passes its tolerances along with the options.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return BackendRep(load(model, device=_device(device), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on tensors, at `opset_version` or else the newest."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
        opset = onnx.helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        graph = onnx.helper.make_graph([node], node.op_type, [], [])
        graph.input.extend(_declare(name, array.dtype, array.shape) for name, array in inputs.items())
        outputs = list(filter(None, node.output))
        if outputs_info is None:
            graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
        else:
            graph.output.extend(_declare(x, *info) for x, info in zip(outputs, outputs_info, strict=True))
        model = onnx.shape_inference.infer_shapes(onnx.helper.make_model(graph, opset_imports=[opset]))
        return cls.run_model(model, inputs, device, **kwargs)


def _device(name: str) -> Device:
    return discovery.device("cpu" if name.upper().partition(":")[0] == "CPU" else name.lower())


def _declare(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
