"""Operators on strings. They run on the host."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from stolon.core.dtypes import BOOL, F32, I64, OBJECT
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("StringConcat")
def string_concat(context: Context, a: Value, b: Value) -> Value:
    shape = context.builder.broadcast_shape(a.shape, b.shape)
    operands = context.builder.align(_strings(a), _strings(b))
    return context.builder.host("join_strings", operands, [(OBJECT, shape)])[0]


@operator("StringSplit")
def string_split(context: Context, x: Value, *, delimiter: str = "", maxsplit: int = -1) -> Sequence[Value]:
    types = [(OBJECT, (*x.shape, None)), (I64, x.shape)]
    return context.builder.host("split_strings", [_strings(x)], types, delimiter=delimiter, most=maxsplit)


@operator("StringNormalizer")
def string_normalizer(
    context: Context,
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
    (words,) = context.builder.host(
        "normalize_strings",
        [_strings(ops.squeeze(x, 0) if x.rank == 2 else x)],
        [(OBJECT, [None])],
        stopwords=stopwords,
        match_case=is_case_sensitive,
        change=case_change_action,
    )
    return ops.unsqueeze(words, 0) if x.rank == 2 else words


@operator("RegexFullMatch")
def regex_full_match(context: Context, x: Value, *, pattern: str = "") -> Value:
    # Python would accept a class such as [[:alpha:]], and take it to mean something else.
    expect(not re.search(r"\[:\^?[a-z]+:\]", pattern), f"named classes are not supported in {pattern!r}")
    try:
        re.compile(pattern, re.ASCII)
    except (re.error, ValueError) as error:
        expect(False, f"cannot use the pattern {pattern!r}: {error}")
    return context.builder.host("full_match", [_strings(x)], [(BOOL, x.shape)], pattern=pattern)[0]


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    context: Context,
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
    (counts,) = context.builder.host(
        "count_ngrams",
        [rows],
        [(F32, (rows.shape[0], width))],
        grams=tuple(column_of),
        columns=tuple(column_of.values()),
        width=width,
        widest_gap=max_skip_count,
    )
    if mode == "IDF":
        counts = ops.minimum(counts, 1)
    if mode != "TF" and weights:
        expect(len(weights) == len(grams), "each n-gram needs a weight")
        by_column = np.ones(width, F32)
        by_column[list(ngram_indexes)] = weights
        counts = counts * context.builder.constant(by_column)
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
