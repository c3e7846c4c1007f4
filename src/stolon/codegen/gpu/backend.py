"""A GPU, as the shared lowering sees it, and the distinct kernels of one program on it."""

from collections.abc import Iterable, Sequence

from stolon.backends.gpu.abi import MOST_ARGUMENT_BYTES
from stolon.backends.gpu.target import GpuTarget
from stolon.codegen.builder.kernel import Kernel
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.terms import Buffer, Term, accesses
from stolon.codegen.gpu import lower_contractions, nvrtc, ordered, selection
from stolon.codegen.gpu.dialects import prelude
from stolon.codegen.gpu.kernel import GpuKernel, argument_bytes, group_limit
from stolon.codegen.gpu.point import ThreadEpilogue
from stolon.codegen.gpu.pointwise import pointwise
from stolon.codegen.gpu.reduction import reduction
from stolon.codegen.schedule.backend import AddLaunch, Backend
from stolon.core.dims import Dim, Expr
from stolon.core.errors import DeviceError


class GpuBackend(Backend):
    epilogue = ThreadEpilogue

    def __init__(self, device: str, target: GpuTarget) -> None:
        super().__init__(device)
        self.target, self.rules = target, lower_contractions.rules(target) | selection.RULES
        self.pointwise, self.scatter, self.cumulate = pointwise, ordered.scatter, ordered.cumulate
        self._definitions: dict[str, str] = {}

    def add(self, k: Kernel) -> str:
        assert isinstance(k, GpuKernel)
        needed = argument_bytes(k.arguments)
        if self.target.dialect == "opencl" and needed > MOST_ARGUMENT_BYTES:
            raise DeviceError(
                f"a {k.family} kernel needs {needed} bytes of arguments, and OpenCL allows "
                f"{MOST_ARGUMENT_BYTES}: give the model fewer symbolic sizes, or run it on the CPU"
            )
        return k.provided or super().add(k)

    def has_room_for(self, terms: Sequence[Term]) -> bool:
        """Half is kept for the results, the sizes of the loops, and the operands of a matmul."""
        needed: set[Buffer | Dim] = set()
        for access in accesses(*terms):
            looked_up = (dim for lookup in access.lookups for dim in (lookup.extent, lookup.stride))
            parts = (access.buffer, access.offset, *access.strides, *looked_up)
            needed.update(x for x in parts if isinstance(x, Buffer | Expr))
        return argument_bytes(needed) <= MOST_ARGUMENT_BYTES // 2

    def reduction(self, launch: AddLaunch, work: Assignment) -> None:
        reduction(launch, work, group_limit(self.target))

    def new_kernel(self, family: str) -> GpuKernel:
        return GpuKernel(self.target, family)

    def listing(self, names: Iterable[str]) -> str:
        """The kernels that the driver provides have no source."""
        definitions = (self._definitions.get(name, "") for name in dict.fromkeys(names))
        return "\n".join([prelude(self.target), *definitions])

    def code(self) -> bytes:
        """A cubin for CUDA. OpenCL's driver takes the source."""
        source = self.listing(self._definitions)
        if self.target.dialect == "cuda":
            return nvrtc.cubin(source, self.target.architecture)
        return source.encode()

    def _define(self, name: str, k: GpuKernel) -> None:
        self._definitions[name] = k.text(name)
