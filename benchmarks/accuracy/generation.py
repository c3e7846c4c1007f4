"""Check `LanguageModel`'s greedy tokens against Transformers', for each exporter and architecture.

It needs torch, transformers, onnxscript and onnxruntime-genai. Optimum needs a Transformers older than 5, so
run `--only optimum` in an environment of its own. The folders stay in the zoo. Exits with 1 on a miss.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import stolon
from benchmarks.checks import check, exit_status
from benchmarks.models.zoo import zoo_folder

KINDS = ("genai", "pytorch", "optimum", "smollm2")


def compare(folder: Path) -> bool:
    """Each prompt alone, and then all at once, when the long ones go on from the caches of the first time."""
    cases = json.loads((folder / "expected.json").read_text())
    expected = [tokens for _, tokens in cases]
    with stolon.LanguageModel(folder, fallback=False) as lm:
        settings: dict[str, Any] = {"max_new_tokens": max(map(len, expected))}
        alone = [lm.generate(prompt, **settings).tokens for prompt, _ in cases]
        futures = [lm.submit(prompt, **settings) for prompt, _ in cases]
        together = [future.result().tokens for future in futures]
        is_paged = lm._decoder.is_batched
    finding = f"{folder.name}: {sum(map(len, expected))} tokens, of {len(cases)} prompts"
    return check(
        is_paged and alone == together == expected, finding + ("" if is_paged else ", with no pages")
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="extend", nargs="+", choices=KINDS, help="default: all but optimum")
    kinds = parser.parse_args().only or [kind for kind in KINDS if kind != "optimum"]
    from benchmarks.models.decoders import folders_of  # and with it PyTorch

    return exit_status([compare(x) for kind in kinds for x in folders_of(kind, zoo_folder() / "decoders")])
