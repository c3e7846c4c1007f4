"""Operators on strings. They run on the host."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from stolon.core.dtypes import BOOL, F32, I32, I64, OBJECT, U32
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import Mismatch, expect
from stolon.ir.primitives.text import regex
from stolon.ir.vocabulary import Vocabulary


@operator("StringConcat")
def string_concat(a: Value, b: Value) -> Value:
    shape = a.builder.broadcast_shape(a.shape, b.shape)
    operands = a.builder.align(_strings(a), _strings(b))
    return a.builder.host("join_strings", operands, [(OBJECT, shape)])[0]


@operator("StringSplit")
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> Sequence[Value]:
    types = [(OBJECT, (*x.shape, None)), (I64, x.shape)]
    return x.builder.host("split_strings", [_strings(x)], types, delimiter=delimiter, most=maxsplit)


@operator("StringNormalizer")
def string_normalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: tuple[str, ...] = (),
) -> Value:
    """Cases follow Unicode's own rules, whatever the locale."""
    expect(x.rank in (1, 2), f"needs a vector or a single row, got {x}")
    expect(case_change_action in ("LOWER", "UPPER", "NONE"), f"{case_change_action!r} is no change of case")
    (words,) = x.builder.host(
        "normalize_strings",
        [_strings(ops.squeeze(x, 0) if x.rank == 2 else x)],
        [(OBJECT, [None])],
        stopwords=stopwords,
        match_case=is_case_sensitive,
        change=case_change_action,
    )
    return ops.unsqueeze(words, 0) if x.rank == 2 else words


@operator("RegexFullMatch")
def regex_full_match(x: Value, *, pattern: str = "") -> Value:
    _check_patterns(pattern)
    return x.builder.host("full_match", [_strings(x)], [(BOOL, x.shape)], pattern=pattern)[0]


@operator("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> Value:
    """One empty separator, or the expression ".", asks for single characters."""
    expect(bool(separators or tokenexp), "needs separators or a tokenexp")
    expect(mincharnum > 0, "mincharnum must be positive")
    token = "" if separators else tokenexp
    if separators == ("",) or token == ".":
        expect(mincharnum == 1, "single characters need a mincharnum of 1")
        token, separators = "", ()
    _check_patterns(token, *separators)
    return x.builder.host(
        "tokenize",
        [_strings(x)],
        [(OBJECT, (*x.shape, None))],
        token=token,
        separators=separators,
        shortest=mincharnum,
        mark=bool(mark),
        padding=pad_value,
    )[0]


def _check_patterns(*patterns: str) -> None:
    try:
        for pattern in patterns:
            regex(pattern)
    except ValueError as error:
        raise Mismatch(str(error)) from None


@operator("MurmurHash3", domain="com.microsoft")
def murmur_hash(x: Value, *, positive: int = 1, seed: int = 0) -> Value:
    expect(x.dtype == OBJECT or x.dtype.itemsize in (4, 8), f"needs strings or wide numbers, got {x}")
    (hashes,) = x.builder.host("murmur_hash", [x], [(U32, x.shape)], seed=seed % 2**32)
    return hashes if positive else ops.cast(hashes, I32)


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...] = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> Value:
    expect(x.rank in (1, 2), f"needs one sequence or a batch of them, got {x}")
    expect(mode in ("TF", "IDF", "TFIDF"), f"the mode is TF, IDF or TFIDF, not {mode!r}")
    grams = _ngrams(pool_strings or pool_int64s, ngram_counts)
    expect(
        len(grams) == len(ngram_indexes) and min(ngram_indexes, default=-1) >= 0, "each n-gram needs an index"
    )
    column_of = {
        gram: column
        for gram, column in zip(grams, ngram_indexes, strict=True)
        if min_gram_length <= len(gram) <= max_gram_length
    }
    rows, width = x if x.rank == 2 else ops.unsqueeze(x, 0), max(ngram_indexes) + 1
    vocabulary = Vocabulary(
        tuple(gram if len(gram) > 1 else gram[0] for gram in column_of), tuple(column_of.values())
    )
    counts = x.builder.emit(
        "count_ngrams",
        rows,
        vocabulary=vocabulary,
        lengths=tuple(sorted(set(map(len, column_of)))),
        width=width,
        widest_gap=max_skip_count,
    )
    if mode == "IDF":
        counts = ops.minimum(counts, 1)
    if mode != "TF" and weights:
        expect(len(weights) == len(grams), "each n-gram needs a weight")
        by_column = np.ones(width, F32)
        by_column[list(ngram_indexes)] = weights
        counts = counts * x.builder.constant(by_column)
    return ops.reshape(counts, (*x.shape[:-1], width))


def _ngrams(pool: tuple[object, ...], starts: Sequence[int]) -> list[tuple[object, ...]]:
    """The pool holds the 1-grams, then the 2-grams and so on, each kind from its entry in `starts`."""
    bounds = [*starts, len(pool)]
    expect(bounds == sorted(bounds) and bounds[0] >= 0, "ngram_counts must be rising positions in the pool")
    spans = pairwise(bounds)
    return [pool[i : i + n] for n, (start, end) in enumerate(spans, 1) for i in range(start, end, n)]


def _strings(x: Value) -> Value:
    expect(x.dtype == OBJECT, f"needs strings, got {x}")
    return x
