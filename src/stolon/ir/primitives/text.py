"""Host primitives on strings, which are held as `str` in arrays of objects."""

import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from stolon.core.dtypes import BOOL, F32, I64, OBJECT, U32, U64, Array, DType, is_float
from stolon.ir.primitive import Kind, Primitive, Type, Typed, per_element
from stolon.ir.vocabulary import Vocabulary

# The patterns that converters write, which Python reads as RE2 does and matches in linear time, at a
# twentieth of the cost of a call into RE2: a run of one class of ASCII characters, and a single character.
_WORDS = re.compile(
    r"""(?P<edge>(?:\\b)?)
    (?P<letter>\\[wd]|\[(?:\\[wd]|\w-\w|[\w'\#@.+])+\])
    (?:(?P=letter)?\+|\{[1-9],\})
    (?P=edge)""",
    re.ASCII | re.VERBOSE,
)
_CHARACTER = re.compile(r"([^\\.^$*+?()\[\]{}|])|\\([!-/:-@\[-`{-~])|\[([^\\^\[\]])\]")


def _each(function: Callable[..., object], dtype: DType, *operands: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), OBJECT).astype(dtype)


def parse_numbers(x: Array, *, dtype: DType) -> Array:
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
    texts = x.flat if delimiter else map(str.rstrip, x.flat)  # the unsplit rest loses its whitespace too
    pieces: list[list[str]] = [text.split(delimiter or None, most) if text else [] for text in texts]
    return _padded(pieces, x.shape, ""), np.array([len(row) for row in pieces], I64).reshape(x.shape)


def _padded(rows: list[list[str]], shape: tuple[int, ...], padding: str) -> Array:
    lengths = np.fromiter(map(len, rows), I64, len(rows))
    table = np.empty((len(rows), lengths.max(initial=0)), OBJECT)
    table.fill(padding)  # which, unlike `np.full`, makes no new string for each element
    table[np.arange(table.shape[1]) < lengths[:, None]] = np.fromiter(chain(*rows), OBJECT, lengths.sum())
    return table.reshape(*shape, table.shape[1])


def _normalize(x: Array, *, stopwords: tuple[str, ...], match_case: int, change: str) -> Array:
    """The words that are no stop words or, if none is left, one empty string."""
    fold: Callable[[str], str] = str if match_case else str.lower
    recase: Callable[[str], str] = str.lower if change == "LOWER" else str.upper if change == "UPPER" else str
    dropped = set(map(fold, stopwords))
    kept = [word for word in x.flat if fold(word) not in dropped] if dropped else x.flat
    return np.array([*map(recase, kept)] or [""], OBJECT)


def regex(pattern: str) -> Any:
    """ONNX's patterns are RE2's. Python's have other classes, and prefer the first match to the longest."""
    import re2  # which few models need

    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = True, True, False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(
            f"cannot use the pattern {pattern!r}: {error.args[0].decode(errors='replace')}"
        ) from None


def _full_match(x: Array, *, pattern: str) -> Array:
    compiled = regex(pattern)
    return _each(lambda text: compiled.fullmatch(text.encode()) is not None, BOOL, x)


def _tokenize(
    x: Array, *, token: str, separators: tuple[str, ...], shortest: int, mark: bool, padding: str
) -> Array:
    """Each string's tokens along a new last axis: what matches `token`, what lies between separators, or else
    each character. `mark` puts the control characters for the start and the end of a text around them.
    """
    rows = [[text] if token or separators else list(text) for text in x.flat]
    for pattern in [token] if token else separators:
        cut = _cutter(pattern, shortest, is_token=bool(token))
        rows = [[*filter(None, chain.from_iterable(map(cut, row)))] for row in rows]
        if shortest > 1:
            rows = [[piece for piece in row if len(piece) >= shortest] for row in rows]
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return _padded(rows, x.shape, padding)


def _cutter(pattern: str, shortest: int, *, is_token: bool) -> Callable[[str], Iterable[str]]:
    if is_token and _WORDS.fullmatch(pattern):
        return re.compile(pattern, re.ASCII).findall
    if not is_token and (character := _CHARACTER.fullmatch(pattern)):
        return partial(str.split, sep="".join(character.groups("")))
    return partial(_matches, regex(pattern), shortest) if is_token else partial(_between, regex(pattern))


def _matches(pattern: Any, shortest: int, text: str) -> Iterator[str]:
    """After a match that is too short, the search goes on from its second character."""
    data, start = text.encode(), 0
    while start < len(data) and (match := pattern.search(data, start)):
        found = match.group().decode()
        if len(found) >= shortest:
            yield found
        start = match.end() if len(found) >= shortest else _next_character(data, match.start())


def _between(pattern: Any, text: str) -> Iterator[str]:
    """As in ONNX Runtime, a separator that matches nothing swallows the next character."""
    data, start = text.encode(), 0
    while start < len(data):
        match = pattern.search(data, start)
        end, after = match.span() if match else (len(data), len(data))
        yield data[start:end].decode()
        start = after if after > end else _next_character(data, end)


def _next_character(utf8: bytes, position: int) -> int:
    position += 1
    while position < len(utf8) and utf8[position] >> 6 == 0b10:
        position += 1
    return position


def _murmur_hash(x: Array, *, seed: int) -> Array:
    """The 32-bit MurmurHash3 of each string's UTF-8, or of each number's bytes."""
    keys = (key.encode() if isinstance(key, str) else key.tobytes() for key in x.flat)
    return np.array([_murmur3(key, seed) for key in keys], U32).reshape(x.shape)


def _murmur3(key: bytes, seed: int) -> int:
    def rotated(word: int, bits: int) -> int:
        word %= 2**32
        return (word << bits | word >> 32 - bits) % 2**32

    *words, tail = struct.unpack(f"<{len(key) // 4 + 1}I", key.ljust(len(key) // 4 * 4 + 4, b"\0"))
    state = seed
    for word in words:
        state = rotated(state ^ rotated(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    state = (state ^ rotated(tail * 0xCC9E2D51, 15) * 0x1B873593 ^ len(key)) % 2**32
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor % 2**32
    return state


def _count_ngrams(
    x: Array, *, vocabulary: Vocabulary, lengths: tuple[int, ...], width: int, widest_gap: int
) -> Array:
    """How often each n-gram occurs in each row, with its items evenly spaced by any gap allowed.

    The vocabulary gives its column. A key is one item, or a tuple of several.
    """
    counts, span = np.zeros((len(x), width), F32), x.shape[1]
    for length in lengths:
        for step in range(1, 2 if length == 1 else min(widest_gap + 1, (span - 1) // (length - 1)) + 1):
            starts = span - (length - 1) * step
            items = [x[:, i * step :][:, :starts].ravel().tolist() for i in range(length)]
            grams = items[0] if length == 1 else zip(*items, strict=True)
            columns = np.fromiter(map(vocabulary.index.get, grams, repeat(-1)), I64, len(items[0]))
            found = np.flatnonzero(columns >= 0)
            np.add.at(counts.ravel(), found // starts * width + columns[found], F32.type(1))
    return counts


def _counts_type(x: Typed, *, width: int, **_: object) -> Type:
    return Type(F32, (x.shape[0], width))


PRIMITIVES = (
    Primitive("parse_numbers", Kind.HOST, None, parse_numbers, per_element(64)),
    Primitive("format_numbers", Kind.HOST, None, _format_numbers, per_element(64)),
    Primitive(
        "join_strings", Kind.HOST, None, lambda a, b: _each(str.__add__, OBJECT, a, b), per_element(16)
    ),
    Primitive("split_strings", Kind.HOST, None, _split, per_element(128)),
    Primitive("normalize_strings", Kind.HOST, None, _normalize, per_element(32)),
    Primitive("full_match", Kind.HOST, None, _full_match, per_element(16)),
    Primitive("tokenize", Kind.HOST, None, _tokenize, per_element(128)),
    Primitive("murmur_hash", Kind.HOST, None, _murmur_hash, per_element(64)),
    Primitive("count_ngrams", Kind.HOST, _counts_type, _count_ngrams, per_element(48)),
)
