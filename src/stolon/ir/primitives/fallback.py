"""The last resort: ONNX's reference evaluator, on a model of one node."""

from functools import lru_cache
from textwrap import shorten
from typing import Any

import numpy as np

from stolon.core.boxes import box, unbox
from stolon.core.dtypes import BOX, OBJECT, Array, DType
from stolon.ir.primitive import Kind, Primitive


@lru_cache(maxsize=256)
def _evaluator(model: bytes) -> Any:
    import onnx  # which a warm start of any other model does without
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(onnx.ModelProto.FromString(model))


def _evaluate(*operands: Array, model: bytes, dtypes: tuple[DType | None, ...]) -> tuple[Array, ...]:
    """`dtypes` are those that the standard prescribes for the results. The evaluator often widens them."""
    # Some of its operators write to their inputs.
    given = (unbox(x).copy() if isinstance(unbox(x), np.ndarray | list | dict) else None for x in operands)
    try:
        evaluator = _evaluator(model)
        results = evaluator.run(None, dict(zip(evaluator.input_names, given, strict=True)))
        if evaluator.proto_.graph.node[0].op_type == "DictVectorizer":  # it leaves out the axis of rows
            results = [np.atleast_2d(results[0])]
        return tuple(_result(result, dtype) for result, dtype in zip(results, dtypes, strict=True))
    except Exception as error:  # it raises every kind, assertions included
        cause = shorten(f"{type(error).__name__}: {error}", 300)  # some quote the whole model
        raise ValueError(f"ONNX's reference evaluator failed: {cause}") from error


def _result(result: Any, dtype: DType | None) -> Array:
    if result is None or (isinstance(result, list | dict) and (dtype is None or dtype == BOX)):
        return box(result)
    array = np.asarray(result, dtype)
    return array.astype(OBJECT) if array.dtype.kind == "U" else array


PRIMITIVES = (Primitive("fallback", Kind.HOST, None, _evaluate, random=True),)
