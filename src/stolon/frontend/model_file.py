"""Reading a model: its protobuf, its tensors and its signature."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from stolon.core.dtypes import ABSENT, Array, DType, is_float
from stolon.core.errors import ModelError
from stolon.core.limits import MOST_FOLDED_BYTES, MOST_NESTING
from stolon.core.memo import cached_property
from stolon.core.ports import Metadata, Port, Signature
from stolon.frontend import wire
from stolon.frontend.nodes import nodes_in
from stolon.frontend.validation import validate
from stolon.ir.counters import COUNTER
from stolon.program.objective import EditedModel
from stolon.storage.lookalikes import HEAD_BYTES, lookalike
from stolon.storage.pieces import release, set_aside
from stolon.storage.scratch import Scratch
from stolon.storage.source import Source
from stolon.system.pages import PAGE

LFS_POINTER = b"version https://git-lfs"
HINTED = "stolon.hinted"  # the denotation of an input whose shape is likely, and not required
_EMBEDDED = "stolon.embedded"  # a key of `external_data`: the bytes were left in the model's own file


class ModelFile:
    def __init__(
        self, source: Source, scratch: Scratch | None = None, edited: EditedModel | None = None
    ) -> None:
        self.source, self._scratch = source, scratch or Scratch()
        self.proto, weights = _parse(source, self._scratch)
        self._embedded = _leave_in_place(self.proto.graph, weights)
        if edited:
            self.proto = onnx.ModelProto.FromString(edited.content)
        validate(self.proto)
        source.foresee(_locations(self.proto))
        self._mapped: dict[str, Array] = {}

    def signature(self, *, counted: bool = False) -> Signature:
        """`counted` adds the counter that seeded random operators need. A stage declares it as an input."""
        graph = self.proto.graph
        counted = counted and self._has_seeds and all(info.name != COUNTER.name for info in graph.input)
        initialized = {x.name for x in (*graph.initializer, *(x.values for x in graph.sparse_initializer))}
        return Signature(
            inputs=tuple(_input_port(info) for info in graph.input if info.name not in initialized),
            overridable=tuple(_port(info) for info in graph.input if info.name in initialized),
            outputs=tuple(map(_output_port, graph.output)),
            metadata=_metadata(self.proto),
            counter=COUNTER if counted else None,
        )

    @cached_property
    def _has_seeds(self) -> bool:
        nodes = (node for body in (self.proto.graph, *self.proto.functions) for node in nodes_in(body))
        return any(attribute.name == "seed" for node in nodes for attribute in node.attribute)

    def hinted_inputs(self) -> dict[str, Port]:
        """Those of a stage that come from other stages. The signature leaves their shapes open."""
        return {info.name: _port(info) for info in self.proto.graph.input if info.type.denotation == HINTED}

    def array(self, tensor: onnx.TensorProto) -> Array:
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external_array(tensor)
            return onnx.numpy_helper.to_array(tensor)
        except KeyError as error:
            fault = f"{tensor.data_type} is not an ONNX element type"
            raise ModelError(f"the tensor {tensor.name!r} is damaged: {fault}") from error
        except (ValueError, TypeError) as error:
            raise ModelError(f"the tensor {tensor.name!r} is damaged: {error}") from error

    def open_weights(self) -> None:
        """Make the source open every file of weights that the model names."""
        for tensor in tensors_in(self.proto):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                self.array(tensor)

    def supply_weights(self, location: str, content: bytes) -> None:
        """Take these bytes for the file of weights that the model names so."""
        self._mapped[location] = np.frombuffer(content, np.uint8)

    def dense_array(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        if math.prod(sparse.dims) * values.itemsize > MOST_FOLDED_BYTES:
            raise ModelError(
                f"the sparse tensor {sparse.values.name!r} has the shape {list(sparse.dims)}; "
                f"the limit is {MOST_FOLDED_BYTES:,} bytes when dense"
            )
        try:
            dense = np.full(tuple(sparse.dims), "" if values.dtype.hasobject else 0, values.dtype)
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (ValueError, IndexError, MemoryError) as error:
            raise ModelError(f"the sparse tensor {sparse.values.name!r} is damaged: {error}") from error
        return dense

    def _external_array(self, tensor: onnx.TensorProto) -> Array:
        """A view of the mapped file, so that a weight is read only when it is used."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if _EMBEDDED in entries:
            return self._embedded[entries[_EMBEDDED]]
        raw, dtype = self.external_bytes(tensor), dtype_of(tensor.data_type)
        if bits_of(dtype) % 8 == 0:
            return raw.view(dtype).reshape(tuple(tensor.dims))
        packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw.tobytes())
        return set_aside(onnx.numpy_helper.to_array(packed), [raw])

    def external_bytes(self, tensor: onnx.TensorProto) -> Array:
        """Those of a tensor that `proto` marks as external, as they are stored."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if _EMBEDDED in entries:
            return self._embedded[entries[_EMBEDDED]].reshape(-1).view(np.uint8)
        if "location" not in entries:
            raise ModelError(f"the tensor {tensor.name!r} is marked as external, but names no file")
        location, dtype = entries["location"], dtype_of(tensor.data_type)
        if location not in self._mapped:
            mapping = self.source.read_weights(location, self._scratch)
            self._mapped[location] = np.frombuffer(mapping, np.uint8)
        data, start = self._mapped[location], int(entries.get("offset", 0))
        if bytes(data[: len(LFS_POINTER)]) == LFS_POINTER:
            raise ModelError(f"the weights file {location!r} is a Git LFS pointer: run `git lfs pull`")
        bits = bits_of(dtype)
        length = int(entries.get("length", -(-math.prod(tensor.dims) * bits // 8)))
        if not 0 <= start <= start + length <= len(data):
            raise ModelError(
                f"the weights file {location!r} is too short: it has {len(data)} bytes, "
                f"and the tensor {tensor.name!r} ends at {start + length}"
            )
        raw = np.asarray(data[start : start + length])
        if length < PAGE:  # these are read in many places, and each read would map far more
            raw = raw.copy()
            release(data[start : start + length])
        return raw


def tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    """Those of attributes, subgraphs and functions too."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    yield from tensors_in(inner)


def _locations(model: onnx.ModelProto) -> Iterator[str]:
    for tensor in tensors_in(model):
        if tensor.data_location == tensor.EXTERNAL:
            yield from (entry.value for entry in tensor.external_data if entry.key == "location")


def dtype_of(code: int) -> DType:
    """The type that ONNX's `TensorProto.DataType` number stands for."""
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None


def format_of(dtype: DType) -> Any:
    """A number type's `bits`, `min` and finite `max`. NumPy alone does not know the narrow ones."""
    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    return describe(dtype)


def bits_of(dtype: DType) -> int:
    return 8 * dtype.itemsize if dtype.kind in "bcO" or dtype.itemsize > 1 else int(format_of(dtype).bits)


def _leave_in_place(graph: onnx.GraphProto, weights: dict[int, Array]) -> dict[str, Array]:
    """Plain tensors become views of the file. Any other gets its bytes back, and is judged as usual."""
    names, views = Counter(tensor.name for tensor in graph.initializer), {}
    for position, raw in weights.items():
        tensor = graph.initializer[position]
        if names[tensor.name] == 1 and (view := _plain_view(tensor, raw)) is not None:
            tensor.data_location, views[str(position)] = tensor.EXTERNAL, view
            tensor.external_data.add(key=_EMBEDDED, value=str(position))
        else:
            tensor.raw_data = raw.tobytes()
            release(raw)
    return views


def _plain_view(tensor: onnx.TensorProto, raw: Array) -> Array | None:
    if tensor.data_location == tensor.EXTERNAL or tensor.HasField("segment"):
        return None
    try:
        dtype = dtype_of(tensor.data_type)
        return None if bits_of(dtype) % 8 else raw.view(dtype).reshape(tuple(tensor.dims))
    except (ModelError, ValueError, TypeError):
        return None


def _parse(source: Source, scratch: Scratch) -> tuple[onnx.ModelProto, dict[int, Array]]:
    """The model, and the bytes that were left out of its initializers, by position."""
    data = source.read(scratch)
    rest, weights = wire.split_weights(data)
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(rest)
    except DecodeError as error:
        if "depth" in str(error).lower():  # protobuf's own limit, which comes at about the same place
            raise ModelError(f"subgraphs or types are nested about {MOST_NESTING} deep, or more") from error
        raise _no_model(source, data) from error
    if not proto.HasField("graph") or not proto.opset_import:
        raise _no_model(source, data, ": it lacks a graph or an opset")
    release(np.frombuffer(data, np.uint8))
    return proto, weights


def _no_model(source: Source, data: memoryview, sign: str = "") -> ModelError:
    if kind := lookalike(bytes(data[:HEAD_BYTES])):
        return ModelError(f"{source} is not an ONNX model; it is {kind}")
    return ModelError(f"{source} is truncated, or is not an ONNX model{sign}")


def _metadata(model: onnx.ModelProto) -> Metadata:
    def text(field: str | bytes) -> str:  # a wrong encoding here is no reason to refuse a model
        return field if isinstance(field, str) else field.decode(errors="replace")

    return Metadata(
        producer_name=text(model.producer_name),
        domain=text(model.domain),
        version=model.model_version if model.HasField("model_version") else 2**63 - 1,
        description=text(model.doc_string),
        graph_name=text(model.graph.name),
        graph_description=text(model.graph.doc_string),
        custom_metadata_map={text(entry.key): text(entry.value) for entry in model.metadata_props},
    )


def _input_port(info: onnx.ValueInfoProto) -> Port:
    return replace(_port(info), shape=None) if info.type.denotation == HINTED else _port(info)


def _output_port(info: onnx.ValueInfoProto) -> Port:
    """People expose an inner value by adding its bare name to the outputs. Compiling finds its type."""
    if info.type.WhichOneof("value") in (None, "tensor_type") and not info.type.tensor_type.elem_type:
        return Port(info.name, ABSENT, None, ("optional",))
    return _port(info)


def _port(info: onnx.ValueInfoProto) -> Port:
    type_, containers, key = info.type, [], None
    while (kind := type_.WhichOneof("value")) in ("optional_type", "sequence_type", "map_type"):
        containers.append(kind.removesuffix("_type"))
        if kind == "map_type":
            type_, key = type_.map_type.value_type, dtype_of(type_.map_type.key_type)
        else:
            type_ = getattr(type_, kind).elem_type
    if kind != "tensor_type":
        raise ModelError(f"{info.name!r} is not declared as a tensor, a sequence, a map or an optional")
    tensor = type_.tensor_type
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    shape = sizes if tensor.HasField("shape") else None
    return Port(info.name, dtype_of(tensor.elem_type), shape, tuple(containers), key)
