"""The settings that change a model, or write it out. A session that has none of them does without onnx."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx

from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.frontend.model_file import ModelFile, dtype_of, tensors_in
from stolon.frontend.nodes import RANDOM_OPERATORS, nodes_in
from stolon.loading.sources import ModelLike, open_source
from stolon.system.files import writing


def edited(
    model: ModelLike, initializers: Mapping[str, Array], weight_files: Mapping[str, bytes], seed: int | None
) -> ModelLike:
    """With these initializers and files for its own, and a seed for each random operator that has none."""
    with closing(open_source(model)) as source:
        file = ModelFile(source)
        unseeded = [] if seed is None else list(_unseeded(file.proto))
        if not unseeded and not initializers and not weight_files:
            return model
        for location, content in weight_files.items():
            file.supply_weights(location, content)
        numbers = np.random.default_rng((seed or 0) % 2**64).choice(2**24, len(unseeded), replace=False)
        for node, number in zip(unseeded, numbers.tolist(), strict=True):
            node.attribute.append(
                onnx.helper.make_attribute("seed", number if node.op_type == "Dropout" else float(number))
            )
        for tensor in file.proto.graph.initializer:
            if (array := initializers.get(tensor.name)) is not None:
                dtype = dtype_of(tensor.data_type)
                if (array.dtype, array.shape) != (dtype, tuple(tensor.dims)):
                    given = f"{array.dtype}{list(array.shape)}"
                    raise InputError(f"the initializer {tensor.name!r} is {dtype}{tensor.dims}, not {given}")
                tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        return _in_one_piece(_with_weights(file))


def write(model: ModelLike, path: Path, weights_file: str | None) -> None:
    if path.suffix == ".ort":
        raise InputError(f"cannot write {path}: Stolon has no ORT format")
    with closing(open_source(model)) as source:
        proto = _with_weights(ModelFile(source))
    with writing(path):
        if weights_file:
            (path.parent / weights_file).unlink(missing_ok=True)  # onnx would append to it
            onnx.save(proto, path, "protobuf", save_as_external_data=True, location=weights_file)
        else:
            path.write_bytes(_in_one_piece(proto))


def _unseeded(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for node in (node for body in (model.graph, *model.functions) for node in nodes_in(body)):
        draws = node.op_type in RANDOM_OPERATORS or (node.op_type == "Dropout" and len(node.input) == 3)
        if draws and node.domain in ("", "ai.onnx") and all(x.name != "seed" for x in node.attribute):
            yield node


def _with_weights(file: ModelFile) -> onnx.ModelProto:
    for tensor in tensors_in(file.proto):
        if tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = file.external_bytes(tensor).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return file.proto


def _in_one_piece(model: onnx.ModelProto) -> bytes:
    if sum(len(tensor.raw_data) for tensor in tensors_in(model)) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError("these options need the model in one piece, which protobuf limits to 2 GiB")
    content: bytes = model.SerializeToString()
    return content
