"""Runs the CUDA driver's tests through NVIDIA's bindings on `stand_in.c`, which needs no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in needs a C compiler")
def test_the_driver_keeps_nvidias_rules(tmp_path):
    pytest.importorskip("cuda.bindings")
    # The first has all the code. The others are there to be found, by their names, as already loaded.
    cuda, *blas = (tmp_path / name for name in ("libcuda.so.1", "libcublas.so.13", "libcublasLt.so.13"))
    for library in (cuda, *blas):
        inputs = [HERE / "stand_in.c", "-ldl"] if library == cuda else ["-Wl,--no-as-needed", cuda]
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-pthread",
            f"-Wl,-soname,{library.name}",
            "-o",
            library,
            *inputs,
        ]
        subprocess.run(command, check=True)

    cases = [
        HERE / name for name in ("test_drivers.py", "test_cublas.py", "test_dlpack.py", "stand_in_cases.py")
    ]
    options = ["-qs", "-kcuda or stand_in", "--noconftest", "-pno:cacheprovider", "-Werror"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *cases],
        env=os.environ | {"LD_PRELOAD": ":".join(map(str, (cuda, *blas))), "STOLON_REQUIRE_CUDA": "1"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
