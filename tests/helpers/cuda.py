"""Compiling for CUDA, which needs no GPU."""

import pytest

from stolon.backends.cpu.target import host_target
from stolon.backends.gpu.target import GpuTarget, Placement
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.program.program import Segment, Specialisation
from stolon.storage.source import Source


def cuda_families(model, architecture, decoding=None):
    """Those of the kernels that NVRTC has compiled for a model's bytes or file."""
    pytest.importorskip("cuda.bindings")
    placement = Placement("cuda:0", gpus=(("cuda:0", GpuTarget("cuda", architecture)),))
    compiler = OnnxCompiler(Source(model), placement=placement, decoding=decoding)
    program = compiler.compile(Specialisation({}), host_target(), lambda _: 0, lambda *_: None)
    launches = [x for step in program.steps if isinstance(step, Segment) for x in step.launches]
    return {x.family for x in launches if x.kernel.encode() in program.gpu_code["cuda:0"]}
