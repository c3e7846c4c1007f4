"""Builds OpenCL C, and calls its kernels."""

import struct
import threading
import warnings
from collections.abc import Sequence

import pyopencl as cl

from stolon.backends.gpu.driver import Pointer
from stolon.backends.opencl.buffers import Buffers
from stolon.core.errors import DeviceError

_as_long = struct.Struct("q").pack


class Program:
    """PoCL and NVIDIA's driver keep what they build on disk, and pyopencl does so for the others."""

    def __init__(self, context: cl.Context, source: bytes) -> None:
        options = ["-w"]  # or PoCL prints its count of warnings
        if context.devices[0].single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # for any log at all
            self._program = cl.Program(context, source.decode()).build(options)
        self._kernels: dict[str, Kernel] = {}

    def kernel(self, name: str) -> "Kernel":
        return self._kernels.get(name) or self._kernels.setdefault(name, Kernel(self._program, name))


class Kernel:
    def __init__(self, program: cl.Program, name: str) -> None:
        self._name = name
        self._kernel = cl.Kernel(program, name)
        self._parameter_count = self._kernel.num_args
        self._lock = threading.Lock()  # arguments are state of the kernel until it is enqueued

    def enqueue(
        self, queue: cl.CommandQueue, groups: int, threads: int, arguments: Sequence[int], buffers: Buffers
    ) -> None:
        values: list[cl.Buffer | bytes] = []
        for argument in arguments:
            if isinstance(argument, Pointer):
                buffer, offset = buffers.locate(argument)
                values += buffer, _as_long(offset)
            else:
                values.append(_as_long(argument))
        if len(values) != self._parameter_count:  # or it would run with the last launch's
            raise DeviceError(f"{self._name} has {self._parameter_count} parameters, and got {len(values)}")
        with self._lock:
            set_argument = self._kernel.set_arg
            for index, value in enumerate(values):
                set_argument(index, value)
            cl.enqueue_nd_range_kernel(queue, self._kernel, (groups * threads,), (threads,))
