"""The last resort: ONNX's reference evaluator, on a model of one node."""

from functools import lru_cache
from textwrap import shorten
from typing import Any

import numpy as np

from stolon.core.dtypes import Array, DType
from stolon.ir.primitive import Kind, Primitive, per_element
from stolon.system import forks


@lru_cache(maxsize=256)
def _evaluator(model: bytes) -> Any:
    with forks.excluded():
        import onnx  # which a warm start of any other model does without
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(onnx.ModelProto.FromString(model))


def _evaluate(*operands: Array, model: bytes, dtypes: tuple[DType | None, ...]) -> tuple[Array, ...]:
    """`dtypes` are those that the standard prescribes for the results. The evaluator often widens them."""
    try:
        evaluator = _evaluator(model)
        results = evaluator.run(None, dict(zip(evaluator.input_names, operands, strict=True)))
        return tuple(np.asarray(result, dtype) for result, dtype in zip(results, dtypes, strict=True))
    except Exception as error:  # it raises every kind, assertions included
        cause = shorten(f"{type(error).__name__}: {error}", 300)  # some quote the whole model
        raise ValueError(f"ONNX's reference evaluator failed: {cause}") from error


PRIMITIVES = (Primitive("fallback", Kind.HOST, None, _evaluate, per_element(128), random=True),)
