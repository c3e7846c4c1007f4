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

    def __init__(self, context: cl.Context, source: bytes) -> None:
        options = ["-w"]  # or PoCL prints its count of warnings
        if context.devices[0].single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # for any log at all
            self._program = cl.Program(context, source.decode()).build(options)
        self._kernels: dict[str, OpenClKernel] = {}

    def kernel(self, name: str, arguments: Sequence[int]) -> "OpenClKernel":
        """The first launch's arguments show which parameters are pointers."""
        if name not in self._kernels:
            self._kernels[name] = OpenClKernel(self._program, name, arguments)
        return self._kernels[name]


class OpenClKernel:
    def __init__(self, program: cl.Program, name: str, arguments: Sequence[int]) -> None:
        self._name = name
        self._kernel = cl.Kernel(program, name)
        self._parameter_count = self._kernel.num_args
        types: list[type[np.int64] | None] = []
        for argument in arguments:
            types += (None, np.int64) if isinstance(argument, DeviceAddress) else (np.int64,)
        self._check_count(types)
        self._kernel.set_scalar_arg_dtypes(types)  # or pyopencl guesses, which takes longer than a launch

    def enqueue(
        self, queue: cl.CommandQueue, groups: int, threads: int, arguments: Sequence[int], buffers: Buffers
    ) -> None:
        values: list[Any] = []
        for argument in arguments:
            values += buffers.locate(argument) if isinstance(argument, DeviceAddress) else (argument,)
        self._check_count(values)
        addresses = (x for x in arguments if isinstance(x, DeviceAddress))
        with buffers.in_turn(
            queue, addresses
        ):  # its lock also covers the arguments, which are the kernel's state
            self._kernel.set_args(*values)
            cl.enqueue_nd_range_kernel(queue, self._kernel, (groups * threads,), (threads,))

    def _check_count(self, values: Sequence[object]) -> None:
        if len(values) != self._parameter_count:
            raise DeviceError(f"{self._name} has {self._parameter_count} parameters, and got {len(values)}")
