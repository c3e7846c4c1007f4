"""The examples run as they are. MiniLM's is left out, since it downloads its model."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_digits_cnn_reaches_97_percent_in_both_engines(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "digits.py"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    scores = dict(re.findall(r"(.+): ([\d.]+)% of 450 held-out digits", done.stdout))
    assert scores["Stolon"] == scores["ONNX Runtime"]
    assert float(scores["Stolon"]) >= 97
