"""The onnx package's own cases, at its own tolerances. Those that download a model are left out."""

import tomllib
from pathlib import Path

import pytest

from benchmarks.accuracy.conformance import cases, check

CASES = cases("node") | cases("simple")
KNOWN_FAILURES = {
    name: group["reason"]
    for group in tomllib.loads(Path(__file__).with_name("known_failures.toml").read_text())["failures"]
    for name in group["cases"]
}


def marked(name):
    """An expanded case repeats another, with the operator's body written out."""
    known = pytest.mark.xfail(name in KNOWN_FAILURES, reason=KNOWN_FAILURES.get(name, ""), strict=True)
    return pytest.param(name, marks=[known, pytest.mark.slow] if "_expanded" in name else known)


@pytest.mark.parametrize("name", [marked(name) for name in sorted(CASES)])
def test_case(name, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "onnx-caches" / name))
    check(CASES[name])


def test_every_known_failure_is_a_case():
    assert not KNOWN_FAILURES.keys() - CASES.keys()
