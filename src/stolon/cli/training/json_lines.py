"""A language model's training data, from a JSON Lines file."""

import json
from collections.abc import Sequence
from pathlib import Path

from stolon.cli.batches import fixed_rows
from stolon.cli.training.dataset import DEFAULT_TEXTS, Shuffled
from stolon.core.errors import InputError
from stolon.core.ports import Port
from stolon.system.files import expanded
from stolon.train.data.texts import TextEncoder, TokenizedText, padded_batch


def text_batches(
    path: Path,
    encoder: TextEncoder,
    ports: Sequence[Port],
    max_length: int | None,
    size: int | None,
    seed: int,
) -> Shuffled:
    texts, fixed = _read(path, encoder, max_length), fixed_rows(ports)
    size = size or next(iter(fixed.values()), DEFAULT_TEXTS)
    return Shuffled(len(texts), fixed, size, seed, lambda rows: padded_batch([texts[row] for row in rows]))


def _read(path: Path, encoder: TextEncoder, max_length: int | None) -> list[TokenizedText]:
    try:
        lines = expanded(path).read_text("utf-8-sig").split("\n")  # `splitlines` also cuts inside strings
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as UTF-8 text: {getattr(error, 'strerror', error)}") from error
    texts = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                texts.append(encoder.encode(json.loads(line), max_length))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise InputError(f"{path}, line {number}: each line must be one JSON value ({cause})") from error
    if not texts:
        raise InputError(f"{path} has no examples")
    return texts
