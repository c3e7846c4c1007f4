"""A GPU, as the shared lowering sees it."""

from collections.abc import Callable, Iterable, Sequence

from stolon.backends.gpu.abi import MOST_ARGUMENT_BYTES
from stolon.backends.gpu.target import GpuTarget
from stolon.codegen.assignment import Assignment
from stolon.codegen.gpu import lower_products, ordered
from stolon.codegen.gpu.epilogue import Epilogue
from stolon.codegen.gpu.kernel import Kernel, argument_bytes, group_limit
from stolon.codegen.gpu.library import Library
from stolon.codegen.gpu.pointwise import pointwise
from stolon.codegen.gpu.reduction import reduction
from stolon.codegen.schedule import Schedule
from stolon.codegen.terms import Buffer, Term, accesses
from stolon.core.dims import Dim, Expr


class GpuBackend:
    def __init__(self, device: str, target: GpuTarget) -> None:
        self.device, self.target, self.library = device, target, Library(target)
        self.products = lower_products.rules(target)

    def has_room_for(self, terms: Sequence[Term]) -> bool:
        """Half is kept for the results, the sizes of the loops, and the operands of a product."""
        needed: set[Buffer | Dim] = set()
        for access in accesses(*terms):
            looked_up = (dim for lookup in access.lookups for dim in (lookup.extent, lookup.stride))
            parts = (access.buffer, access.offset, *access.strides, *looked_up)
            needed.update(x for x in parts if isinstance(x, Buffer | Expr))
        return argument_bytes(needed) <= MOST_ARGUMENT_BYTES // 2

    def pointwise(self, schedule: Schedule, work: Assignment, family: str) -> None:
        schedule.launch(family, lambda k: pointwise(k, work))

    def reduction(self, schedule: Schedule, work: Assignment) -> None:
        reduction(schedule.launch, work, group_limit(self.target))

    def scatter(self, schedule: Schedule, work: Assignment, combine: str | None) -> None:
        schedule.launch("scatter", lambda k: ordered.scatter(k, work, combine))

    def cumulate(self, schedule: Schedule, work: Assignment, combine: str, axis: int) -> None:
        schedule.launch("cumulate", lambda k: ordered.cumulate(k, work, combine, axis))

    def over_result(
        self, work: Assignment, family: str, result: Buffer, rows: Dim, columns: Dim
    ) -> Assignment | None:
        return work.over_matrix(result, rows, (columns,))

    def epilogue(self, work: Assignment, result: Buffer, columns: Dim) -> Epilogue:
        return Epilogue(work, result, columns)

    def kernel(self, family: str, write: Callable[[Kernel], None]) -> tuple[str, Kernel]:
        k = Kernel(self.target, family)
        write(k)
        return self.library.add(k), k

    def listing(self, names: Iterable[str]) -> str:
        return self.library.source(names)
