"""Loaded cubins, and CUDA graphs of their kernels. All of it needs the context to be current."""

from collections.abc import Callable
from functools import partial
from typing import Any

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


class CudaGraph:
    """What `enqueue` puts on a stream, none of which runs until the graph is launched."""

    def __init__(self, context: CudaContext, stream: Any, code: Cubin, enqueue: Callable[[], None]) -> None:
        with context.capturing():
            # A stricter mode would forbid harmless calls, such as a finaliser's query of an event.
            call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                enqueue()
            finally:
                template = call(cu.cuStreamEndCapture, stream)
                context.release(partial(call, cu.cuGraphDestroy, template))  # once this block ends
            self.handle = call(cu.cuGraphInstantiate, template, 0)
        context.release_with(self, partial(_destroy_graph, self.handle, code))


def _destroy_graph(handle: Any, kept_loaded: Cubin) -> None:
    call(cu.cuGraphExecDestroy, handle)  # a launch that is under way still ends
