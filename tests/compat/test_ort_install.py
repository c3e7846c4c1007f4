"""Taking onnxruntime's place. It changes a whole process, so each test runs a program."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import onnx
import pytest

from stolon.compat import ort
from tests.helpers.models import parse

INSTALL = "import stolon.compat.ort\nstolon.compat.ort.install()\n"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    onnx.save(parse("g (float[N, 64] x) => (float[N, 32] y) { y = MatMul(x, w) }", w=weights), "model.onnx")


def python(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_warm_start_does_without_onnx_and_the_real_package():
    ort.InferenceSession("model.onnx")
    script = """
        import importlib.util, sys, onnxruntime.capi._pybind_state
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        assert onnxruntime.InferenceSession is InferenceSession is stolon.compat.ort.InferenceSession
        assert importlib.util.find_spec("onnxruntime")
        session = InferenceSession("model.onnx")
        try:
            session.run(None, {})
        except InvalidArgument:
            print(*session.get_outputs()[0].shape, "onnx" in sys.modules)
    """
    assert python("-c", 2 * INSTALL + dedent(script)) == ["N", "32", "False"]


def test_with_no_real_package():
    script = f"""
        import sys, importlib.metadata, stolon.compat.ort
        sys.path[:] = [x for x in sys.path if x != {str(Path(np.__file__).parents[1])!r}]
        assert not list(importlib.metadata.distributions(name="onnxruntime"))
        stolon.compat.ort.install()
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        print(importlib.metadata.version("onnxruntime"))
        print(*importlib.metadata.packages_distributions()["onnxruntime"])
        print(TypeHelper.ort_type_to_numpy_type("tensor(float)").__name__)
        print(importlib.util.find_spec("onnxruntime.quantization"))
    """
    assert python("-c", dedent(script)) == [ort.__version__, "onnxruntime", "float32", "None"]


@pytest.mark.parametrize("real_package", [True, False])
def test_the_backend_module_runs_on_stolon(real_package):
    script = f"""
        import sys, numpy as np, stolon.compat.ort
        path = sys.path[:]
        sys.path[:] = [x for x in path if {real_package} or x != {str(Path(np.__file__).parents[1])!r}]
        stolon.compat.ort.install()
        sys.path[:] = path
        from onnxruntime import backend
        x = np.ones((3, 64), "f")
        print(*backend.prepare("model.onnx").run(x)[0].shape, *backend.run("model.onnx", [x])[0].shape)
        print("stolon" in backend.prepare.__module__, backend.supports_device("CPU"))
    """
    assert python("-c", dedent(script)) == ["3", "32", "3", "32", str(not real_package), "True"]


@pytest.mark.parametrize("before", ["", "import onnxruntime\n"], ids=["first", "after the real one"])
def test_the_real_packages_tools_stay(before):
    script = """
        from types import SimpleNamespace
        import numpy as np, onnxruntime
        from onnxruntime import quantization
        from onnxruntime.capi._pybind_state import quantize_matmul_4bits

        feeds = {"x": np.random.default_rng(0).standard_normal((8, 64), np.float32)}
        samples = iter([feeds, None])
        quantization.quantize_static("model.onnx", "int8.onnx", SimpleNamespace(get_next=samples.__next__))
        sessions = map(onnxruntime.InferenceSession, ["model.onnx", "int8.onnx"])
        exact, rough = (session.run(None, feeds)[0] for session in sessions)
        assert 0 < np.linalg.norm(exact - rough) < 0.05 * np.linalg.norm(exact)
        packed, scales, zeros = np.zeros((1, 1, 16), "u1"), np.zeros(1, "f"), np.zeros(1, "u1")
        quantize_matmul_4bits(packed, np.full((32, 1), -8, "f"), scales, zeros, 32, 1, 32, True)
        print(scales[0], quantization.calibrate.onnxruntime.InferenceSession.__module__)
    """
    assert python("-c", before + INSTALL + dedent(script)) == ["1.0", ort.InferenceSession.__module__]


@pytest.mark.parametrize("program", [["app/main.py"], ["-m", "app.main"]])
def test_a_program_and_its_children_run_with_no_edit(program):
    Path("app").mkdir()
    Path("app/beside.py").touch()
    script = """
        import importlib.util, multiprocessing, subprocess, sys
        import onnxruntime

        def engine():
            return onnxruntime.InferenceSession.__module__

        if __name__ == "__main__":
            print(*sys.argv[1:], bool(importlib.util.find_spec("beside")))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(engine(), pool.apply(engine), flush=True)
            child = "from onnxruntime.capi import _pybind_state as c; print(c.InferenceSession.__module__)"
            subprocess.run([sys.executable, "-c", child], check=True)
    """
    Path("app/main.py").write_text(dedent(script))
    printed = python("-m", "stolon.compat.ort", *program, "-m", "one")
    assert printed == ["-m", "one", str(len(program) == 1), *3 * [ort.InferenceSession.__module__]]


@pytest.mark.parametrize(("arguments", "cause"), [([], "usage"), (["absent.py"], "no script absent.py")])
def test_the_launcher_names_a_mistake(arguments, cause):
    with pytest.raises(AssertionError, match=cause):
        python("-m", "stolon.compat.ort", *arguments)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_listing_the_providers_leaves_a_forked_child_its_gpus(opencl):
    script = """
        import os, sys, numpy as np, onnxruntime

        *_, provider = onnxruntime.get_available_providers()
        onnxruntime.get_device()
        print(*{"pyopencl", "cuda.bindings"} & set(sys.modules), flush=True)
        if not os.fork():
            session = onnxruntime.InferenceSession("model.onnx", providers=[provider])
            (y,) = session.run(None, {"x": np.ones((1, 64), "f")})
            print(session.get_providers()[0], y.size, flush=True)
            os._exit(0)
        os.wait()
    """
    assert python("-c", INSTALL + dedent(script)) == ["OpenCLExecutionProvider", "32"]
