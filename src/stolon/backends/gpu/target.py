"""The GPUs that code is made for, and which nodes go to which."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self


@dataclass(frozen=True)
class GpuTarget:
    dialect: Literal["opencl", "cuda"]
    architecture: str = ""  # CUDA's, such as sm_80. OpenCL's driver compiles the source itself
    largest_group: int = 256  # threads; kernels use no more than 256, and no more than 32 KiB of local memory
    has_float64: bool = True
    has_blas: bool = False  # large matmuls may be launches of `BLAS_MATMUL`
    precision: str = "exact"  # of those matmuls
    toolkit: int = 0  # CUDA's major version, whose code an older driver cannot load
    is_batch_invariant: bool = False  # no order of a sum depends on a size that is known only at run time
    converts_float16: ClassVar[bool] = True


@dataclass(frozen=True)
class Placement:
    """Devices go by their full names, such as `opencl:0`. `gpus` has all those that are named."""

    device: str = "cpu"
    overrides: tuple[tuple[str, str], ...] = ()  # a glob over node names, and a device; the first match wins
    gpus: tuple[tuple[str, GpuTarget], ...] = ()

    def batch_invariant(self) -> Self:
        """Gives a row the same bits in any batch, as the CPU does. cuBLAS does not promise that."""
        gpus = ((name, replace(x, is_batch_invariant=True, has_blas=False)) for name, x in self.gpus)
        return replace(self, gpus=tuple(gpus))
