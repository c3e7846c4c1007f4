"""Loaded cubins, and CUDA graphs of their kernels. All of it needs the context to be current."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from stolon.backends.cuda.context import CudaContext, call


class Cubin:
    """Stays loaded as long as its module, or a graph of its kernels."""

    def __init__(self, context: CudaContext, cubin: bytes) -> None:
        self.handle = call(cu.cuModuleLoadData, cubin)
        context.release_with(self, partial(call, cu.cuModuleUnload, self.handle))


class CudaModule:
    def __init__(self, context: CudaContext, cubin: bytes) -> None:
        self.code = Cubin(context, cubin)
        self._functions: dict[str, Any] = {}

    def function(self, name: str) -> Any:
        if name not in self._functions:
            self._functions[name] = call(cu.cuModuleGetFunction, self.code.handle, name.encode())
        return self._functions[name]


class KernelCall(NamedTuple):
    kernel: str
    groups: int
    threads: int
    arguments: Sequence[int]


class CudaGraph:
    """Kernels that run one after another, each time that the graph is launched.

    It is built node by node, since a capture would make any thread's wait for the whole device fail.
    """

    def __init__(self, context: CudaContext, module: CudaModule, calls: Sequence[KernelCall]) -> None:
        template, earlier = call(cu.cuGraphCreate, 0), list[Any]()
        try:
            for kernel, groups, threads, arguments in calls:
                node, values = cu.CUDA_KERNEL_NODE_PARAMS(), np.array(arguments, np.int64)
                pointers = values.ctypes.data + values.itemsize * np.arange(len(values))
                node.func, node.kernelParams = module.function(kernel), pointers.ctypes.data
                node.gridDimX, node.blockDimX = groups, threads
                node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
                earlier = [call(cu.cuGraphAddKernelNode, template, earlier, len(earlier), node)]
            self.handle = call(cu.cuGraphInstantiate, template, 0)
        finally:
            call(cu.cuGraphDestroy, template)
        context.release_with(self, partial(_destroy_graph, self.handle, module.code))


def _destroy_graph(handle: Any, kept_loaded: Cubin) -> None:
    call(cu.cuGraphExecDestroy, handle)  # a launch that is under way still ends
