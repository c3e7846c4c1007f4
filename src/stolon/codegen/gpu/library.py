"""The distinct kernels of one program on one GPU, and the code that its driver loads."""

from collections.abc import Iterable

from stolon.backends.gpu.abi import MOST_ARGUMENT_BYTES
from stolon.backends.gpu.target import GpuTarget
from stolon.codegen.gpu import nvrtc
from stolon.codegen.gpu.dialects import prelude
from stolon.codegen.gpu.kernel import Kernel, argument_bytes
from stolon.core.errors import DeviceError


class Library:
    def __init__(self, target: GpuTarget) -> None:
        self.target = target
        self.definitions: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def add(self, kernel: Kernel) -> str:
        """The name of the kernel, which it shares with any equal one."""
        if kernel.provided:
            return kernel.provided
        needed = argument_bytes(kernel.arguments)
        if self.target.dialect == "opencl" and needed > MOST_ARGUMENT_BYTES:
            raise DeviceError(
                f"a {kernel.family} kernel needs {needed} bytes of arguments, and OpenCL allows "
                f"{MOST_ARGUMENT_BYTES}: give the model fewer symbolic sizes, or run it on the CPU"
            )
        text = kernel.definition("")
        if text not in self._names:
            name = self._names[text] = f"{kernel.family}_{len(self._names)}"
            self.definitions[name] = kernel.definition(name)
        return self._names[text]

    def source(self, names: Iterable[str] | None = None) -> str:
        """Of those kernels, or of all. The ones that the driver provides have none."""
        wanted = self.definitions if names is None else dict.fromkeys(names)
        return "\n".join([prelude(self.target), *(self.definitions.get(name, "") for name in wanted)])

    def code(self) -> bytes:
        """A cubin for CUDA. OpenCL's driver takes the source."""
        if self.target.dialect == "cuda":
            return nvrtc.cubin(self.source(), self.target.architecture)
        return self.source().encode()
