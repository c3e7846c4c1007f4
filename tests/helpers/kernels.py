"""The targets that kernels are tested on, and which kernels a model compiles to."""

from stolon.backends.cpu.target import runnable_targets
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.program.program import Specialisation
from stolon.storage.source import Source

WIDTHS = {target.vector_bytes: target for target in reversed(runnable_targets())}


def families(model):
    program = OnnxCompiler(Source(model.SerializeToString())).compile(
        Specialisation({}),
        runnable_targets()[0],
        lambda _: 0,
        lambda *_: None,
    )
    return [launch.family for step in program.steps for launch in step.launches]
