"""Host primitives on strings, which are held as `str` in arrays of objects."""

import math
import re
from collections.abc import Callable

import numpy as np

from stolon.core.dtypes import BOOL, F32, I64, OBJECT, U64, Array, DType, is_float
from stolon.ir.primitive import Kind, Primitive


def _each(function: Callable[..., object], dtype: DType, *operands: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), OBJECT).astype(dtype)


def _parse_numbers(x: Array, *, dtype: DType) -> Array:
    def bits(text: str) -> int:
        try:
            return int(text) % 2**64  # a float would round a long integer
        except ValueError:
            return int(number) % 2**64 if math.isfinite(number := float(text)) else 0

    return _each(float, dtype, x) if is_float(dtype) else _each(bits, U64, x).astype(dtype)


def _format_numbers(x: Array) -> Array:
    def spell(number: float) -> str:
        """Eight digits, as ONNX Runtime writes them."""
        return f"{number:.8g}".replace("nan", "NaN").replace("inf", "INF")

    return _each(spell if is_float(x.dtype) else lambda number: str(int(number)), OBJECT, x)


def _split(x: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    """Each string's pieces, padded with empty strings along a new last axis, and how many there are."""
    pieces: list[list[str]] = [text.split(delimiter or None, most) if text else [] for text in x.flat]
    counts = np.array([len(row) for row in pieces], I64)
    table = np.full((x.size, counts.max(initial=0)), "", OBJECT)
    for row, found in zip(table, pieces, strict=True):
        row[: len(found)] = found
    return table.reshape(*x.shape, table.shape[1]), counts.reshape(x.shape)


def _normalize(x: Array, *, stopwords: tuple[str, ...], match_case: int, change: str) -> Array:
    """The words that are no stop words or, if none is left, one empty string."""
    fold: Callable[[str], str] = str if match_case else str.lower
    recase: Callable[[str], str] = str.lower if change == "LOWER" else str.upper if change == "UPPER" else str
    dropped = set(map(fold, stopwords))
    return np.array([recase(word) for word in x.flat if fold(word) not in dropped] or [""], OBJECT)


def _full_match(x: Array, *, pattern: str) -> Array:
    compiled = re.compile(pattern, re.ASCII)  # in RE2, which ONNX names, \d, \s and \w are ASCII
    return _each(lambda text: compiled.fullmatch(text) is not None, BOOL, x)


def _count_ngrams(
    x: Array, *, grams: tuple[tuple[object, ...], ...], columns: tuple[int, ...], width: int, widest_gap: int
) -> Array:
    """How often each of `grams` occurs in each row, with its items evenly spaced by any gap allowed."""
    column_of = dict(zip(grams, columns, strict=True))
    lengths = set(map(len, grams))
    counts = np.zeros((len(x), width), F32)
    for row, items in zip(counts, x.tolist(), strict=True):
        for length in lengths:
            for step in range(1, 2 if length == 1 else min(widest_gap, len(items)) + 2):
                for gram in zip(*(items[i * step :] for i in range(length)), strict=False):
                    if gram in column_of:
                        row[column_of[gram]] += 1
    return counts


PRIMITIVES = (
    Primitive("parse_numbers", Kind.HOST, None, _parse_numbers),
    Primitive("format_numbers", Kind.HOST, None, _format_numbers),
    Primitive("join_strings", Kind.HOST, None, lambda a, b: _each(str.__add__, OBJECT, a, b)),
    Primitive("split_strings", Kind.HOST, None, _split),
    Primitive("normalize_strings", Kind.HOST, None, _normalize),
    Primitive("full_match", Kind.HOST, None, _full_match),
    Primitive("count_ngrams", Kind.HOST, None, _count_ngrams),
)
