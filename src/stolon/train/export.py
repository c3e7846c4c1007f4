"""Writes a model with new weights, a piece at a time."""

import copy
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from io import FileIO
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from stolon.core.dtypes import U8, Array, DType
from stolon.core.errors import InputError
from stolon.frontend.model_file import ModelFile, dtype_of, tensors_in
from stolon.frontend.wire import GRAPH, INITIALIZER, RAW_DATA, SIZED, fields, header
from stolon.program.objective import EditedModel
from stolon.storage.pieces import SMALL_BYTES, pieces, release
from stolon.storage.scratch import Scratch
from stolon.storage.source import Source
from stolon.system.files import as_path, replacing, sync, writing
from stolon.system.interrupts import deliver
from stolon.train.model.adapters import Adapter, merge_adapters
from stolon.train.model.modes import switch_to_inference

MOST_BYTES = 2**31 - 1  # in a protobuf message
_PAGE = 4096  # other engines map a tensor that starts on one
_VALUES = ("raw_data", "float_data", "double_data", "int32_data")
_VALUE_NUMBERS = {TensorProto.DESCRIPTOR.fields_by_name[name].number for name in _VALUES}
# Packed, these hold the same bytes as `raw_data` would.
_PLAIN = {n << 3 | SIZED for n in (TensorProto.FLOAT_DATA_FIELD_NUMBER, TensorProto.DOUBLE_DATA_FIELD_NUMBER)}


class _Chunk(NamedTuple):
    """A part of a file: an array, and the type that it is written in."""

    array: Array
    dtype: DType = U8


def export(
    source: Source,
    weights: Mapping[str, Array],
    path: str | os.PathLike[str],
    edited: EditedModel | None = None,
    adapters: Sequence[Adapter] = (),
    scratch: Scratch | None = None,
) -> None:
    """Files are replaced and never written into, so the source's own stay as they are while it has them."""
    target, file = as_path("path", path), ModelFile(source, scratch, edited)
    file.open_weights()
    weights = merge_adapters(file, adapters, weights) if adapters else weights
    original = source.read(Scratch())
    is_repaired = len(file.proto.graph.initializer) != _count_initializers(original)
    is_edited = switch_to_inference(file.proto) or is_repaired or edited is not None
    new = {
        position: _Chunk(weights[tensor.name], dtype_of(tensor.data_type))
        for position, tensor in enumerate(file.proto.graph.initializer)
        if tensor.name in weights
    }
    with writing(target):
        if _is_among(target, source.weight_files.values()):
            raise InputError(f"cannot export to {target}: the original model keeps its weights there")
        for killed in target.parent.glob(f"{_mark(target)}-*"):  # first, as they may have filled the disk
            shutil.rmtree(killed, ignore_errors=True)
        chunks = None
        if not source.weight_files:
            chunks = _serialised(file, new) if is_edited else _spliced(original, new)
        if chunks is None or _size(chunks) > MOST_BYTES:
            _export_with_data_file(file, new, target)
        else:
            with _replacing(target, target) as temporary, temporary.open("wb") as output:
                _write(output, chunks)
        for interim in target.parent.glob(f"{_mark(target)}.*.data"):  # last, as the old model may need one
            interim.unlink(missing_ok=True)


def _mark(target: Path) -> str:
    """It starts an export's temporary names, so that the next can remove what a killed one left."""
    return f".stolon-export-{zlib.crc32(os.fsencode(target.name)):08x}"


def _replacing(path: Path, target: Path) -> AbstractContextManager[Path]:
    return replacing(path, f"{_mark(target)}-", through_link=False)


def _count_initializers(model: memoryview) -> int:
    graphs = (outer.content for outer in fields(model) if outer.tag == GRAPH)
    count = sum(field.tag == INITIALIZER for graph in graphs for field in fields(graph))
    release(np.frombuffer(model, U8))
    return count


def _serialised(file: ModelFile, new: Mapping[int, _Chunk]) -> list[_Chunk]:
    """`file.proto`, with the tensors that it had left in the model's file back inside."""
    model, values = copy.deepcopy(file.proto), dict(new)
    for position, tensor in enumerate(model.graph.initializer):
        if tensor.data_location == TensorProto.EXTERNAL:
            values.setdefault(position, _Chunk(file.external_bytes(tensor)))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
            tensor.raw_data = b"?"  # marks the place for them
    return _spliced(memoryview(model.SerializeToString()), values)


def _spliced(model: memoryview, new: Mapping[int, _Chunk]) -> list[_Chunk]:
    """The model's own bytes, but for the values of the initializers at these positions."""
    chunks, position = [], 0
    for outer in fields(model):
        if outer.tag != GRAPH:
            chunks.append(_verbatim(outer.whole))
            continue
        graph = []
        for field in fields(outer.content):
            if field.tag == INITIALIZER and position in new:
                graph += _field(INITIALIZER, _with_values(field.content, new[position]))
            else:
                graph.append(_verbatim(field.whole))
            position += field.tag == INITIALIZER
        chunks += _field(GRAPH, graph)
    return chunks


def _with_values(tensor: memoryview, values: _Chunk) -> list[_Chunk]:
    chunks, is_placed = [], False
    for field in fields(tensor):
        if field.tag >> 3 not in _VALUE_NUMBERS:
            chunks.append(_verbatim(field.whole))
        elif not is_placed and len(field.content):
            chunks += _field(field.tag if field.tag in _PLAIN else RAW_DATA, [values])
            is_placed = True
    return chunks


def _export_with_data_file(file: ModelFile, new: Mapping[int, _Chunk], path: Path) -> None:
    """Two files cannot be replaced at once. In between, `path` is a new model with a data file of its own."""
    data, source = path.with_name(f"{path.name}.data"), file.source
    if _is_among(data, source.weight_files.values()) and not _is_among(path, [source.content]):
        raise InputError(f"cannot export to {path}: the original model keeps its weights in {data}")
    interim = path.with_name(f"{_mark(path)}.{secrets.token_hex(4)}.data")
    with _replacing(path, path) as new_model, _replacing(data, path) as new_data:
        with new_data.open("wb") as output:
            moved = _move_out(file, new, output)
        _write_model(file.proto, moved, data.name, new_model)
        sync(new_model)  # a full disk must show before anything is replaced
        sync(new_data)
        if path.is_file() and data.exists():
            with _replacing(path, path) as new_interim:
                _write_model(file.proto, moved, interim.name, new_interim)
                sync(new_interim)
                with _replacing(interim, path) as copy:
                    _duplicate(new_data, copy)


def _move_out(file: ModelFile, new: Mapping[int, _Chunk], output: IO[bytes]) -> list[TensorProto]:
    """Give `file.proto` the new weights, and write its large and external tensors. Returns those."""
    moved = []

    def move(tensor: TensorProto, values: _Chunk) -> None:
        if _size([values]) >= SMALL_BYTES:
            output.write(bytes(-output.tell() % _PAGE))
        del tensor.external_data[:]
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", ""), ("offset", output.tell()), ("length", _size([values]))):
            tensor.external_data.add(key=key, value=str(value))
        _write(output, [values])
        moved.append(tensor)

    outside = [x for x in tensors_in(file.proto) if x.data_location == TensorProto.EXTERNAL]
    for position, values in new.items():
        tensor = file.proto.graph.initializer[position]
        for name in _VALUES:
            tensor.ClearField(name)
        if tensor.data_location == TensorProto.EXTERNAL or _size([values]) >= SMALL_BYTES:
            move(tensor, values)
        else:
            tensor.raw_data = values.array.astype(values.dtype).tobytes()
    trained = set(map(id, moved))
    for tensor in outside:
        if id(tensor) not in trained:
            move(tensor, _Chunk(file.external_bytes(tensor)))
    return moved


def _write_model(model: onnx.ModelProto, moved: list[TensorProto], location: str, path: Path) -> None:
    for tensor in moved:
        tensor.external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def _duplicate(original: Path, path: Path) -> None:
    try:
        path.hardlink_to(original)
    except OSError:
        shutil.copyfile(original, path)


def _is_among(path: Path, files: Iterable[FileIO | bytes]) -> bool:
    with suppress(OSError):
        status = path.stat()
        return any(isinstance(x, FileIO) and os.path.samestat(status, os.fstat(x.fileno())) for x in files)
    return False


def _verbatim(content: bytes | memoryview) -> _Chunk:
    return _Chunk(np.frombuffer(content, U8))


def _field(tag: int, content: list[_Chunk]) -> list[_Chunk]:
    return [_verbatim(header(tag, _size(content))), *content]


def _size(chunks: Iterable[_Chunk]) -> int:
    return sum(array.size * dtype.itemsize for array, dtype in chunks)


def _write(output: IO[bytes], chunks: Iterable[_Chunk]) -> None:
    for array, dtype in chunks:
        for _, piece in pieces(array.reshape(-1)):
            deliver()
            output.write(piece.astype(dtype, copy=False).view(U8).data)
