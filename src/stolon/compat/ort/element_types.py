"""Types, as onnxruntime writes them: `tensor(float)`, or a number of ONNX's."""

import re
from functools import cache
from typing import Any

import numpy as np

from stolon.core.dtypes import DType, dtype_named
from stolon.core.errors import InputError, ModelError
from stolon.core.ports import Port

_NAMES = {"float32": "float", "float64": "double", "object": "string"}


def type_text(port: Port) -> str:
    text = f"tensor({_name(port.dtype)})"
    for container in reversed(port.containers):
        if container == "map" and port.key is not None:
            text = f"map({_name(port.key)},{text})"
        else:
            text = f"{'seq' if container == 'sequence' else container}({text})"
    return text


@cache
def element_dtype(element_type: Any) -> DType:
    """Of memory that a caller lays out. It is given as NumPy's type, or as ONNX's number."""
    try:
        if isinstance(element_type, int):
            from stolon.frontend.model_file import dtype_of  # a warm start does without onnx

            element_type = dtype_of(element_type)
        dtype: DType = np.dtype(element_type)
    except (ModelError, TypeError) as error:
        raise InputError(f"{element_type!r} is no element type") from error
    if element_type is None or dtype.kind in "OSUT" or not dtype.isnative:
        raise InputError(f"this needs a type of number in the machine's byte order, not {element_type!r}")
    if re.match(r"(u?int|float)[246](_|$)", dtype.name):
        raise InputError(f"onnxruntime packs {dtype} and Stolon does not, so feed it to `run` as an array")
    return dtype


class TypeHelper:
    """That of `onnxruntime.transformers.io_binding_helper`, for when the real package is absent."""

    @staticmethod
    @cache
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        name = ort_type.removeprefix("tensor(").removesuffix(")").replace("float8e", "float8_e")
        try:
            return dtype_named({ours: name for name, ours in _NAMES.items()}.get(name, name)).type
        except TypeError as error:
            raise InputError(f"NumPy has no type for {ort_type}") from error

    @staticmethod
    @cache
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        name = np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name
        if not hasattr(torch, name):
            raise InputError(f"PyTorch has no type for {ort_type}")
        return getattr(torch, name)


def _name(dtype: DType) -> str:
    return _NAMES.get(dtype.name, dtype.name.replace("_", ""))
