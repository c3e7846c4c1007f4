"""Stages on Ray. The cases that need a cluster are in `cluster_cases.py`."""

import subprocess
import sys
from pathlib import Path

import pytest

import stolon
from benchmarks.distributed.ray_nodes import isolated, why_not_isolated
from stolon.distributed.launch.ray_launcher import RayLauncher


@pytest.mark.parametrize("chosen", ["two_stages", pytest.param("not two_stages", marks=pytest.mark.slow)])
def test_two_nodes(tmp_path, chosen):
    """Ray cannot keep two nodes to loopback, so they run where there is no other interface."""
    if reason := why_not_isolated():
        pytest.skip(reason)
    cases = str(Path(__file__).with_name("cluster_cases.py"))
    command = [sys.executable, "-m", "pytest", cases, f"--basetemp={tmp_path}", "-p", "no:cacheprovider"]
    command += ["-k", chosen]
    result = subprocess.run(isolated(*command), capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("cluster", ["", "head", "local", "head:0", "head:65536", "ray://head:10001", 6379])
def test_a_malformed_address_is_refused(cluster):
    with pytest.raises(stolon.InputError, match="'host:port'"):
        RayLauncher(cluster, ["cpu"], 1)


def test_a_numbered_gpu_is_refused():
    with pytest.raises(stolon.InputError, match="write 'cuda', not 'cuda:1'"):
        RayLauncher("auto", ["cuda:0", "cuda:1"], 1)


def test_missing_ray_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(stolon.StolonError, match=r"stolon\[ray\]"):
        RayLauncher("auto", ["cpu"], 1)
