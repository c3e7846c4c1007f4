"""A stage's model as files. Weights that the source maps are streamed from there, and never held."""

from collections.abc import Iterator, Sequence

import onnx

from stolon.core.dtypes import Array
from stolon.frontend.model_file import ModelFile, tensors_in
from stolon.memory.planner import aligned
from stolon.program.stages import File
from stolon.storage.pieces import pieces

MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "weights.bin"


def files_of(stage: onnx.ModelProto, whole: ModelFile) -> Iterator[File]:
    """`stage` has copies of the whole model's tensors. The external ones are pointed at the new file."""
    arrays, offset = [], 0
    for tensor in tensors_in(stage):
        if tensor.data_location == tensor.EXTERNAL:
            arrays.append(raw := whole.external_bytes(tensor))
            del tensor.external_data[:]
            for key, value in ("location", WEIGHTS_FILE), ("offset", offset), ("length", len(raw)):
                tensor.external_data.add(key=key, value=str(value))
            offset += aligned(len(raw))
    yield MODEL_FILE, iter([memoryview(stage.SerializeToString(deterministic=True))])
    if arrays:
        yield WEIGHTS_FILE, _padded(arrays)


def _padded(arrays: Sequence[Array]) -> Iterator[memoryview]:
    for array in arrays:
        yield from (piece.data for _, piece in pieces(array) if piece.size)
        if padding := aligned(len(array)) - len(array):
            yield memoryview(bytes(padding))
