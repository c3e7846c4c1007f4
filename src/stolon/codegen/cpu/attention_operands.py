"""What the attention kernels work on."""

from dataclasses import dataclass

from stolon.codegen.cpu.kernel import Kernel
from stolon.codegen.lazy import Lazy
from stolon.codegen.llvm.pointer import Pointer
from stolon.codegen.llvm.registers import Index, Reg
from stolon.codegen.terms import Buffer, Term


@dataclass(frozen=True)
class Attention:
    queries: Lazy  # [*batch, queries, depth], contiguous along the depth
    keys: Lazy  # [*batch, keys, depth]
    values: Lazy  # [*batch, keys, columns]
    raw_scores: Buffer  # never stored
    scores: Term  # over [*batch, queries, keys]: the raw ones, scaled and masked
    nan_to_zero: bool

    @staticmethod
    def row(k: Kernel, tensor: Lazy, head: list[Index], row: Index) -> Pointer:
        access = tensor.access
        return k.reads(tensor.buffer) + k.offset([*head, row, 0], access.strides, access.offset)

    def is_defined(self, k: Kernel, total: Reg) -> Reg:
        """False where the result is 0 rather than a quotient by `total`, the sum of the weights."""
        return total > 0.0 if self.nan_to_zero else k.index(k.size(self.keys.shape[-2])) > 0
