"""`stolon demo`: sentence embeddings from a real model."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import typer

from stolon.cli.options import LoadOptions, with_option_groups
from stolon.cli.terminal import milliseconds, note, print_table
from stolon.cli.timing.worker import median_latency
from stolon.core.dtypes import Array
from stolon.core.sizes import format_size
from stolon.loading.sources import local_file
from stolon.system.processes import peak_memory

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = (
    "A cat is asleep on the sofa.",
    "The kitten naps on the couch.",
    "Interest rates rose again in March.",
    "The central bank made loans dearer.",
)


@with_option_groups
def demo(options: LoadOptions) -> None:
    """Embed a few sentences with MiniLM, and show their similarities, the latency and the memory."""
    note(f"loading {REPOSITORY}; the first run downloads 90 MB and compiles it")
    feeds = _tokenize(SENTENCES)
    start = time.perf_counter()
    with options.load(f"hf://{REPOSITORY}/onnx/model.onnx") as model:
        loading = time.perf_counter() - start
        tokens = model.run(feeds)["last_hidden_state"]
        latency = median_latency(lambda: model.run(feeds), seconds=0.5)
        summary = model.summary({name: array.shape for name, array in feeds.items()})

    embeddings = (tokens * feeds["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print_table(
        ["Cosine similarity", *(str(index + 1) for index in range(len(SENTENCES)))],
        (
            [f"{index + 1}  {SENTENCES[index]}", *(f"{similarity:.2f}" for similarity in row)]
            for index, row in enumerate(embeddings @ embeddings.T)
        ),
    )
    batch, length = feeds["input_ids"].shape
    typer.echo(f"load     {loading:.2f} s")
    typer.echo(f"latency  {milliseconds(latency)} for {batch} sentences of up to {length} tokens")
    typer.echo(
        f"memory   {format_size(summary.weight_bytes)} of weights, {format_size(summary.workspace_bytes)} of "
        f"workspace; the process peaked at {format_size(peak_memory())}"
    )


def _tokenize(sentences: Sequence[str]) -> dict[str, Array]:
    from tokenizers import Tokenizer  # here, so that the other commands start without it

    tokenizer: Any = Tokenizer.from_file(str(local_file(f"hf://{REPOSITORY}/tokenizer.json")))
    if hasattr(tokenizer, "compile"):  # since tokenizers 1.0, which Transformers does not allow
        tokenizer = tokenizer.compile()
    encodings = tokenizer.encode_batch(list(sentences))
    longest = max(sum(each.attention_mask) for each in encodings)  # the file pads to 128 tokens
    return {
        "input_ids": np.array([each.ids[:longest] for each in encodings], np.int64),
        "attention_mask": np.array([each.attention_mask[:longest] for each in encodings], np.int64),
        "token_type_ids": np.array([each.type_ids[:longest] for each in encodings], np.int64),
    }
