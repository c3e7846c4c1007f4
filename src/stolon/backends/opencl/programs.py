"""Builds OpenCL C, and calls its kernels."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from stolon.backends.gpu.driver import DeviceAddress
from stolon.backends.opencl.buffers import Buffers
from stolon.core.errors import DeviceError


class OpenClProgram:
    """PoCL and NVIDIA's driver keep what they build on disk, and pyopencl does so for the others."""

    def __init__(self, context: cl.Context, source: bytes, buffers: Buffers) -> None:
        options = ["-w"]  # or PoCL prints its count of warnings
        if context.devices[0].single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # for any log at all
            self._program = cl.Program(context, source.decode()).build(options)
        self._buffers = buffers
        self._kernels: dict[tuple[str, int], cl.Kernel] = {}  # by name and count of parameters

    def enqueue(
        self, queue: cl.CommandQueue, name: str, groups: int, threads: int, arguments: Sequence[int]
    ) -> None:
        values: list[Any] = []
        for argument in arguments:
            values += self._buffers.locate(argument) if isinstance(argument, DeviceAddress) else (argument,)
        if (kernel := self._kernels.get((name, len(values)))) is None:
            kernel = self._kernels[name, len(values)] = self._kernel_for(name, values)
        # The lock in here also covers the arguments, which are the kernel's state.
        with self._buffers.in_turn(queue, (x for x in arguments if isinstance(x, DeviceAddress))):
            kernel.set_args(*values)
            cl.enqueue_nd_range_kernel(queue, kernel, (groups * threads,), (threads,))

    def _kernel_for(self, name: str, values: Sequence[object]) -> cl.Kernel:
        """The first launch's values show which parameters are pointers."""
        kernel = cl.Kernel(self._program, name)
        if len(values) != kernel.num_args:
            raise DeviceError(f"{name} has {kernel.num_args} parameters, and got {len(values)}")
        types = [None if isinstance(x, cl.Buffer) else np.int64 for x in values]
        kernel.set_scalar_arg_dtypes(types)  # or pyopencl guesses, which takes longer than a launch
        return kernel
