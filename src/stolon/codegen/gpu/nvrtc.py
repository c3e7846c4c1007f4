"""CUDA C++ to machine code. It needs neither a GPU nor a driver."""

from collections.abc import Callable
from typing import Any, TextIO

from stolon.core.errors import DeviceError
from stolon.system.extras import pip_install


def cubin(source: str, architecture: str, report: TextIO | None = None) -> bytes:
    """Or PTX, which the driver translates, if the GPU is newer than NVRTC.

    `report` receives the assembler's count of registers and spills for each kernel.
    """
    try:
        from cuda.bindings import nvrtc

        newest = max(_result(nvrtc.nvrtcGetSupportedArchs))
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"compiling for CUDA needs NVRTC: {pip_install('stolon[cuda]')}") from error
    is_known = int(architecture.removeprefix("sm_")) <= newest
    # Only `fma` fuses, so that a result does not depend on which operations share a kernel.
    options = [f"--gpu-architecture={architecture if is_known else f'compute_{newest}'}", "--fmad=false"]
    options += ["--ptxas-options=-v"] if report else []
    program = _result(nvrtc.nvrtcCreateProgram, source.encode(), b"stolon.cu", 0, [], [])

    def fetch(part: str) -> bytes:
        contents = bytearray(_result(getattr(nvrtc, f"nvrtcGet{part}Size"), program))
        _result(getattr(nvrtc, f"nvrtcGet{part}"), program, contents)
        return bytes(contents)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        log = fetch("ProgramLog").rstrip(b"\0").decode()
        if status:
            raise DeviceError(f"NVRTC could not compile for {architecture}: {log}")
        if report:
            report.write(log)
        return fetch("CUBIN" if is_known else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _result(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
