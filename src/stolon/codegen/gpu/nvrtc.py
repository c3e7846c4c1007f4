"""CUDA C++ to machine code. It needs neither a GPU nor a driver."""

from typing import TextIO

from stolon.core.errors import DeviceError
from stolon.system.extras import pip_install


def cubin(source: str, architecture: str, report: TextIO | None = None) -> bytes:
    """`report` receives the assembler's count of registers and spills for each kernel."""
    try:
        from cuda.core import Program, ProgramOptions
    except ImportError as error:
        raise DeviceError(f"compiling for CUDA needs NVRTC: {pip_install('stolon[cuda]')}") from error
    # Only `fma` fuses, so that a result does not depend on which operations share a kernel.
    options = ProgramOptions(arch=architecture, fma=False, ptxas_options="-v" if report else None)
    try:
        return bytes(Program(source, "c++", options).compile("cubin", logs=report).code)
    except Exception as error:  # its errors have no public base class
        raise DeviceError(f"NVRTC could not compile for {architecture}: {error}") from error
