"""The examples run as they are."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(example, folder):
    done = subprocess.run(
        [sys.executable, EXAMPLES / example], cwd=folder, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_digits_cnn_reaches_97_percent_in_both_engines(tmp_path):
    scores = dict(re.findall(r"(.+): ([\d.]+)% of 450 held-out digits", output_of("digits.py", tmp_path)))
    assert scores["Stolon"] == scores["ONNX Runtime"]
    assert float(scores["Stolon"]) >= 97


@pytest.mark.slow
def test_minilm_learns_to_route_messages(tmp_path):
    before, after = re.findall(r"(\d+) of 16 held-out messages", output_of("finetune_minilm.py", tmp_path))
    assert int(before) <= 8
    assert int(after) >= 13
