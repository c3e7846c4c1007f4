"""Compile every CUDA kernel of the zoo's models with NVRTC, which needs no GPU.

Each model first runs on the CPU, to learn which variants and bodies its benchmark cases need.
"""

import argparse
import io
import itertools
import os
import re
import tempfile
import time
from contextlib import closing
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import stolon
from benchmarks.models.cases import CASES
from benchmarks.models.zoo import model_path
from stolon.backends.cpu.target import host_target
from stolon.backends.gpu.target import GpuTarget, Placement
from stolon.codegen.gpu import nvrtc
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.loading.sources import open_source
from stolon.program.program import Specialisation

MODELS = (*dict.fromkeys(case.model for case in CASES.values()), "t5-encoder")
ARCHITECTURES = ("sm_80", "sm_90")
USAGE = re.compile(
    r"Function properties for (\w+).*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL
)


class Usage(NamedTuple):
    kernel: str
    spilled_bytes: int
    registers: int


def specialisations_of(model: str) -> list[Specialisation]:
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, STOLON_CACHE_DIR=cache),
        patch.object(OnnxCompiler, "compile", autospec=True, side_effect=OnnxCompiler.compile) as compiled,
        stolon.load(model_path(model)) as loaded,
    ):
        for case in (case for case in CASES.values() if case.model == model):
            loaded.run(case.feeds())
    return [call.args[1] for call in compiled.call_args_list]


def compile_all(model: str, specialisations: list[Specialisation], target: GpuTarget) -> list[Usage]:
    report = io.StringIO()
    with (
        closing(open_source(model_path(model))) as source,
        patch.object(nvrtc, "cubin", partial(nvrtc.cubin, report=report)),
    ):
        compiler = OnnxCompiler(source, placement=Placement("cuda:0", gpus=(("cuda:0", target),)))
        for specialisation in specialisations:
            compiler.compile(specialisation, host_target(), lambda _: 0, lambda *_: None)
    return [Usage(name, int(spilled), int(used)) for name, spilled, used in USAGE.findall(report.getvalue())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="?", default="*", help="a glob over the models' names")
    pattern = parser.parse_args().models
    print("| Model | Target | cuBLAS | Kernels | Seconds | Most registers | Spilled bytes |")
    print("|---|---|---|--:|--:|---|---|")
    for model in (model for model in MODELS if fnmatchcase(model, pattern)):
        specialisations = specialisations_of(model)
        for architecture, has_blas in itertools.product(ARCHITECTURES, (False, True)):
            start = time.perf_counter()
            usages = compile_all(model, specialisations, GpuTarget("cuda", architecture, has_blas=has_blas))
            seconds, largest = time.perf_counter() - start, max(usages, key=lambda x: x.registers)
            spills = ", ".join(f"{x.spilled_bytes} ({x.kernel})" for x in usages if x.spilled_bytes) or "none"
            print(
                f"| {model} | {architecture} | {'yes' if has_blas else 'no'} | {len(usages)} | {seconds:.1f} "
                f"| {largest.registers} ({largest.kernel}) | {spills} |",
                flush=True,
            )
