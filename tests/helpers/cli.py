"""Runs the command line in this process, on a small model."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest

from stolon.cli.app import main

MODEL = "my modèle.onnx"
GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
lookup (float[batch, length] x, int64[batch, length] ids) => (float[batch, length] y)
<float[3] table = {10, 20, 30}>
{
    [pick] picked = Gather(table, ids)
    [add] y = Add(x, picked)
}
"""
X = np.array([[0, 1, 2], [3, 4, 5]], np.float32)
IDS = np.array([[0, 1, 2], [2, 1, 0]])
Y = np.array([[10, 21, 32], [33, 24, 15]], np.float32)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def invoke(capfd, *arguments):
    with pytest.raises(SystemExit) as exited:
        main(arguments)
    return Outcome(exited.value.code, *capfd.readouterr())


def saved_output():
    with np.load("out.npz") as archive:
        return archive["y"]


def assert_refused(outcome, cause):
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.splitlines()[-1].startswith("error: ")
    assert cause in outcome.err


def save_graph(text):
    header = '<ir_version: 9, opset_import: ["" : 18]>'
    onnx.save(onnx.parser.parse_model(f"{header} g {text}"), MODEL)
