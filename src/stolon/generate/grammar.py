"""Keeps a reply to a JSON schema, through llguidance."""

import json
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stolon.core.dtypes import U8, Array
from stolon.core.errors import InputError, ModelError
from stolon.generate.tokenizer import Tokenizer

# Given free whitespace, a small model may write nothing else.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance follows references by recursion, and some thousands of levels overflow the stack.
MOST_REFERENCE_LEVELS = 1000


def token_trie(tokenizer: Tokenizer) -> LLTokenizer:
    """It is slow to build, and serves every schema."""
    definition = json.loads(tokenizer.definition) | {"padding": None, "truncation": None}
    try:
        return LLTokenizer(json.dumps(definition), eos_token=tokenizer.eos_tokens or None)
    except ValueError as error:
        raise ModelError(f"json_schema cannot be used with this model's tokenizer: {error}") from error


class SchemaMatcher:
    """How far one reply has come in its schema."""

    def __init__(self, trie: LLTokenizer, schema: dict[str, Any]) -> None:
        try:
            grammar = LLMatcher.grammar_from_json_schema(text := json.dumps(schema), defaults=_LAYOUT)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"json_schema is not JSON: {error}") from error
        plain = json.loads(text)  # as llguidance sees it, with no tuples and no part in two places
        if (levels := _reference_levels(plain)) > MOST_REFERENCE_LEVELS:
            raise InputError(
                f"json_schema has too many references: together they lie {levels:,} levels deep, "
                f"and the limit is {MOST_REFERENCE_LEVELS:,}"
            )
        self._matcher = LLMatcher(trie, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._check()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def constrain(self, logits: Array) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), U8)
        self._check()
        # A model's vocabulary may be padded beyond its tokenizer's, and `count` pads with zeros.
        logits[np.unpackbits(mask, count=len(logits), bitorder="little") == 0] = -np.inf

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"json_schema cannot be followed: {self._matcher.get_error()}")


def _reference_levels(schema: dict[str, Any]) -> int:
    """A bound on the depth of any chain of references, which follows each one at most once."""
    deepest: dict[tuple[int, str], int] = {}

    def visit(part: object, depth: int, base: int) -> None:
        if isinstance(part, list):
            for item in part:
                visit(item, depth, base)
        elif isinstance(part, dict):
            if any(isinstance(part.get(key), str) for key in ("$id", "id")):  # it changes what they mean
                base = id(part)
            if isinstance(reference := part.get("$ref"), str):
                deepest[base, reference] = max(depth, deepest.get((base, reference), 0))
            for key, value in part.items():
                visit(value, 0 if part is schema and key in ("$defs", "definitions") else depth + 1, base)

    visit(schema, 1, 0)
    return sum(deepest.values())
