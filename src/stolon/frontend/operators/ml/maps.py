"""Operators between maps and tensors."""

from collections.abc import Sequence

from stolon.core.dtypes import BOX, F32, I64, OBJECT, DType
from stolon.frontend.containers import AnyValue, Boxed, TypeHint, host
from stolon.frontend.operators.ml import DOMAIN
from stolon.frontend.operators.ml.scores import class_labels, rows_of
from stolon.frontend.registry import Context, operator
from stolon.ir.graph import Value
from stolon.ir.primitive import Mismatch, expect

_CASTS = {"TO_FLOAT": F32, "TO_INT64": I64, "TO_STRING": OBJECT}


@operator("ZipMap", domain=DOMAIN)
def zip_map(
    x: Value, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> AnyValue:
    keys, rows = classlabels_int64s or classlabels_strings, rows_of(x)
    x.builder.assume.require_equal(x.shape[-1], len(keys), "needs one label for each column")
    return Boxed(x.builder.emit("zip_map", rows, keys=keys), TypeHint(BOX, ()))


@operator("DictVectorizer", domain=DOMAIN)
def dict_vectorizer(
    context: Context,
    x: AnyValue,
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
) -> AnyValue:
    """As in ONNX Runtime, a key that is not in the vocabulary is ignored."""
    vocabulary, dtype = class_labels(int64_vocabulary, string_vocabulary), _value_type(x)
    operands, row = [x, context.builder.constant(vocabulary)], TypeHint(dtype, (1, len(vocabulary)))
    return host(context.builder, "vectorize_map", operands, [row], dtype=dtype)[0]


@operator("CastMap", domain=DOMAIN)
def cast_map(
    context: Context, x: AnyValue, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> AnyValue:
    expect(cast_to in _CASTS, f"cast_to is one of {', '.join(_CASTS)}, not {cast_to!r}")
    expect(map_form in ("DENSE", "SPARSE"), f"the map_form is DENSE or SPARSE, not {map_form!r}")
    width, dtype = max_map if map_form == "SPARSE" else None, _CASTS[cast_to]
    expect(width is None or width > 0, "max_map must be positive")
    attrs = {"source": _value_type(x), "dtype": dtype, "width": width}
    return host(context.builder, "cast_map", [x], [TypeHint(dtype, (1, width))], **attrs)[0]


def _value_type(x: AnyValue) -> DType:
    if not isinstance(x, Boxed) or x.element.dtype is None:
        raise Mismatch("the input must be a map")
    return x.element.dtype
