"""Stages on a Ray cluster of two nodes. `test_cluster.py` runs these in namespaces of their own."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import stolon
from benchmarks.distributed.ray_nodes import Node, descendants, is_isolated, running, workers
from stolon.distributed.launch import ray_launcher
from stolon.distributed.launch.ray_launcher import RayLauncher

NODES = ("127.0.0.2", "127.0.0.3")
WEIGHTS = dict(zip("abc", np.random.default_rng(0).standard_normal((3, 32, 32), np.float32) / 6, strict=True))
GRAPH = """
    <ir_version: 10, opset_import: ["" : 21]>
    skips (float[rows, 32] x) => (float[rows, 32] first, float[rows, 32] y) {
        xa = MatMul(x, a)
        first = Tanh(xa)
        fb = MatMul(first, b)
        second = Tanh(fb)
        sc = MatMul(second, c)
        y = Add(sc, first)
    }
"""


@pytest.fixture(scope="module", autouse=True)
def cluster():
    assert is_isolated(), "run tests/distributed/test_cluster.py instead"
    with tempfile.TemporaryDirectory() as name:
        head, other = Node(NODES[0], Path(name, "0"), cpus=2), Node(NODES[1], Path(name, "1"), cpus=2, gpus=1)
        with running(head, other) as address:
            yield address


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in WEIGHTS.items())
    onnx.save(model, path := tmp_path_factory.mktemp("model") / "skips.onnx")
    return path


def check_results(model, *lengths):
    batches = [{"x": np.random.default_rng(n).standard_normal((n, 32), np.float32)} for n in lengths]
    for feeds, outputs in zip(batches, model.map(batches, timeout=120), strict=True):
        first = np.tanh(feeds["x"] @ WEIGHTS["a"])
        y = np.tanh(first @ WEIGHTS["b"]) @ WEIGHTS["c"] + first
        np.testing.assert_allclose(outputs["first"], first, atol=1e-5)
        np.testing.assert_allclose(outputs["y"], y, atol=1e-5)


def model_processes():
    """Ray's driver, the actors and their workers."""
    marks = ("stolon.distributed.", "ray::StageActor")
    return [pid for pid, line in descendants().items() if any(word.startswith(marks) for word in line)]


def wait_until_gone(pids):
    deadline = time.monotonic() + 20
    while left := [pid for pid in pids if Path(f"/proc/{pid}").exists()]:
        assert time.monotonic() < deadline, f"{left} are still there"
        time.sleep(0.05)


def test_two_stages_take_a_node_each_and_survive_failures(cluster, path):
    with stolon.load(path, stages=2, cluster=cluster, threads=1) as model:
        check_results(model, 3, 1, 17, 0, 300)
        assert sorted(worker.node for worker in workers()) == list(NODES)
        listening = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
        for pid, node in workers():
            assert {x.split()[3].rpartition(":")[0] for x in listening if f"pid={pid}," in x} == {node}

        os.kill(workers()[1].pid, signal.SIGSTOP)  # so that a call is pending when it dies
        pending = model.submit({"x": np.ones((2, 32), np.float32)})
        os.kill(workers()[1].pid, signal.SIGKILL)
        with pytest.raises(stolon.WorkerError, match="stage 1"):
            pending.result(30)
        check_results(model, 5, 2)

        pids = model_processes()
        assert len(pids) == 5
    wait_until_gone(pids)
    assert "ray" not in sys.modules


def test_three_stages_end_with_a_killed_owner(cluster, path):
    script = f"""if True:
        import stolon
        from tests.distributed import cluster_cases
        model = stolon.load({str(path)!r}, stages=3, cluster={cluster!r})
        cluster_cases.check_results(model, 4, 33, 1)
        print("right", flush=True)
        input()
    """
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, text=True) as owner:
        assert owner.stdout.readline() == "right\n"
        assert {worker.node for worker in workers()} == set(NODES)
        pids = model_processes()
        assert len(pids) == 7
        os.kill(workers()[0].pid, signal.SIGSTOP)
        owner.kill()
    wait_until_gone(pids)


def test_too_few_resources(cluster):
    with pytest.raises(stolon.WorkerError, match="need 6 CPUs and 2 GPUs, but it has 4 CPUs and 1 GPUs"):
        RayLauncher(cluster, ["cuda", "cpu", "cuda"], threads=2)
    assert not model_processes()


def test_another_version(cluster, tmp_path, monkeypatch):
    (tmp_path / "stolon-99.dist-info").mkdir()
    (tmp_path / "stolon-99.dist-info" / "METADATA").write_text("Name: stolon\nVersion: 99")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(stolon.WorkerError, match=r"of stage 0 has Stolon \d.*install Stolon 99 there"):
        RayLauncher(cluster, ["cpu"], 1)


def test_an_address_where_nothing_listens():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(stolon.WorkerError, match=f"{address}: nothing answers"):
            RayLauncher(address, ["cpu"], 1)


def test_a_server_that_never_answers(monkeypatch):
    monkeypatch.setattr(ray_launcher, "JOIN_SECONDS", 0.5)
    monkeypatch.setattr(ray_launcher, "EXIT_SECONDS", 0)
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(stolon.WorkerError, match="not joined"),
    ):
        RayLauncher(f"127.0.0.1:{mute.getsockname()[1]}", ["cpu"], 1)
    assert not model_processes()


def test_the_users_session_lends_its_environment_and_goes_on(cluster, tmp_path):
    import ray

    (tmp_path / "stolon.py").write_text("raise ImportError('hidden')")
    with ray.init(cluster, runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}}):
        kept = ray.put("still here")
        with pytest.raises(stolon.WorkerError, match=rf"node {NODES[1]} of stage 0 has no Stolon .*hidden"):
            RayLauncher("auto", ["cuda"], 1)  # only that node has a GPU
        assert ray.get(kept) == "still here"
