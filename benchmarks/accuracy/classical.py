"""Whether estimators and pipelines of scikit-learn, LightGBM and XGBoost agree with ONNX Runtime.

Each is fitted, exported by its usual converter, and run with `fallback=False` on rows that it has not seen.
"""

import argparse
import os
import sys
import tempfile
import warnings
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

import numpy as np
import onnx
import onnxruntime

import stolon
from benchmarks.models.estimators import cases
from stolon.core.dtypes import Array

TOLERANCE = 1e-4  # of an output's largest value; float32 sums differ with their order
TIE = 1e-6


class Disagreement(Exception):
    pass


def compare(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> tuple[float, int]:
    """The largest relative difference in any score, and how many labels differ between tied classes."""
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    error, ties = 0.0, 0
    with stolon.load(model, fallback=False) as ours:
        for rows in (slice(None), slice(1)):
            batch = {name: column[rows] for name, column in feeds.items()}
            expected = list(map(_table, peer.run(None, batch)))
            for (name, got), wanted in zip(ours.run(batch).items(), expected, strict=True):
                actual = _table(got)
                if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
                    raise Disagreement(
                        f"{name} is {actual.dtype}{actual.shape}, not {wanted.dtype}{wanted.shape}"
                    )
                if wanted.dtype.names or wanted.dtype.kind == "f":
                    error = max(error, _difference(name, _scores(actual), _scores(wanted)))
                elif (differing := (actual != wanted).reshape(len(wanted), -1).any(1)).any():
                    if len(expected) != 2 or not _is_tied(_scores(expected[1])[differing]).all():
                        raise Disagreement(f"{name} differs in {differing.sum()} rows")
                    ties += int(differing.sum())
    return error, ties


def _table(output: Any) -> Array:
    """A list of maps becomes records, whose type names the keys."""
    if isinstance(output, np.ndarray):
        return output
    return np.array(
        [tuple(row[key] for key in sorted(row)) for row in output],
        [(repr(key), "f4") for key in sorted(output[0])],
    )


def _scores(table: Array) -> Array:
    return table.view("f4").reshape(len(table), -1) if table.dtype.names else table


def _is_tied(scores: Array) -> Array:
    return np.asarray((scores >= scores.max(1, keepdims=True) - TIE).sum(1) > 1)


def _difference(name: str, actual: Array, wanted: Array) -> float:
    finite = np.isfinite(wanted)
    if not np.array_equal(actual[~finite], wanted[~finite], equal_nan=True):
        raise Disagreement(f"{name} differs where it is not finite")
    scale = np.abs(wanted[finite]).max(initial=0) or 1
    difference = float(np.abs(actual[finite] - wanted[finite]).max(initial=0) / scale)
    if not difference <= TOLERANCE:
        raise Disagreement(f"{name} differs by {difference:.1e} of its largest value")
    return difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="?", default="*", help="a glob that picks the cases")
    chosen = {name: case for name, case in cases().items() if fnmatch(name, parser.parse_args().names)}
    warnings.simplefilter("ignore")  # small tables and few iterations upset the estimators
    onnxruntime.set_default_logger_severity(4)
    agreed = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STOLON_CACHE_DIR"] = folder
        for name, case in chosen.items():
            try:
                error, ties = compare(*case.export())
            except (Disagreement, stolon.StolonError) as fault:
                print(f"{name:44} FAILS: {fault}")
            else:
                agreed += 1
                print(f"{name:44} within {error:.0e}" + (f", and {ties} tied labels differ" if ties else ""))
    print(f"{agreed} of {len(chosen)} agree with ONNX Runtime {onnxruntime.__version__}")
    sys.exit(agreed < len(chosen) or not chosen)
