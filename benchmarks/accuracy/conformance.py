"""How many of the onnx package's node cases pass, and what it takes to run them."""

import argparse
import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from stolon import ModelError, Summary
from stolon.compat import backend


class Means(IntEnum):
    KERNELS = 0
    HOST = 1
    FALLBACK = 2
    FAILED = 3


SHARES = {
    Means.KERNELS: "on generated kernels alone",
    Means.HOST: "with fallback=False",
    Means.FALLBACK: "with the fallback",
}


@cache
def cases(kind: str) -> dict[str, TestCase]:
    with warnings.catch_warnings(action="ignore"):  # the cases overflow on purpose
        return {case.name: case for case in load_model_tests(kind=kind)}


def check(case: TestCase, fallback: bool = True) -> Summary:
    """Runs a case, and compares as ONNX's own runner does."""
    model, data_sets = (case.model, case.data_sets) if case.model else _read(Path(case.model_dir or ""))
    assert data_sets, "the case has no data"
    with warnings.catch_warnings(action="ignore"):
        prepared = backend.prepare(model, threads=1, fallback=fallback)
        with prepared.model:
            for inputs, expected in data_sets:
                _compare(_plain(expected), prepared.run(_plain(inputs)), case)
            return prepared.model.summary()


def _compare(expected: Any, actual: Any, case: TestCase) -> None:
    """The runner's own walk overlooks a sequence that ends early, and trips on an empty optional."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list | tuple)
        for wanted, got in zip(expected, actual, strict=True):
            _compare(wanted, got, case)
    else:
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _read(folder: Path) -> tuple[onnx.ModelProto, Any]:
    def tensors(data: Path, role: str) -> list[onnx.TensorProto]:
        count = len(list(data.glob(f"{role}_*.pb")))
        return [onnx.load_tensor(data / f"{role}_{index}.pb") for index in range(count)]

    data_sets = [(tensors(data, "input"), tensors(data, "output")) for data in folder.glob("test_data_set*")]
    return onnx.load(folder / "model.onnx"), data_sets


def grade(name: str) -> tuple[Means, str]:
    """The least that a node case passes with, and the operators or the error to blame."""
    try:
        try:
            operators = check(cases("node")[name], fallback=False).host_ops
            return Means.HOST if operators else Means.KERNELS, ", ".join(operators)
        except ModelError:
            return Means.FALLBACK, ", ".join(check(cases("node")[name]).fallback_ops)
    except Exception as error:
        return Means.FAILED, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="name each case that needs more than kernels")
    arguments = parser.parse_args()
    names = list(cases("node"))  # before the fork, so that the workers inherit them
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STOLON_CACHE_DIR"] = folder
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
            grades = list(pool.map(grade, names, chunksize=8))
    for name, (means, blame) in zip(names, grades, strict=True):
        if arguments.list and means != Means.KERNELS:
            print(f"{means.name.lower():8}  {name}  {blame}")
    for most, label in SHARES.items():
        passed = sum(means <= most for means, _ in grades)
        print(f"{passed:,} of {len(names):,} ({passed / len(names):.1%}) pass {label}")
