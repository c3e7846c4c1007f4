"""The CPU, as the shared lowering sees it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from stolon.backends.cpu.target import Target
from stolon.codegen.assignment import Assignment
from stolon.codegen.backend import Rule
from stolon.codegen.cpu import lower_products, ordered
from stolon.codegen.cpu.epilogue import Epilogue
from stolon.codegen.cpu.kernel import Kernel
from stolon.codegen.cpu.library import Library
from stolon.codegen.cpu.pointwise import pointwise
from stolon.codegen.cpu.reduction import reduction
from stolon.codegen.schedule import Schedule
from stolon.codegen.terms import Buffer, Term
from stolon.core.dims import Dim
from stolon.program.program import CPU


class CpuBackend:
    device = CPU

    def __init__(self, target: Target) -> None:
        self.target, self.library = target, Library(target)
        masks: lower_products.Masks = {}
        self.products: dict[str, Rule] = {
            "dot": partial(lower_products.dot, target=target),
            "conv": partial(lower_products.conv, target=target),
            "pool": lower_products.pool,
            "attention": partial(lower_products.attention, target=target, masks=masks),
            "attention_gradient": partial(lower_products.attention_gradient, masks=masks),
        }

    def has_room_for(self, terms: Sequence[Term]) -> bool:
        return True

    def pointwise(self, schedule: Schedule, work: Assignment, family: str) -> None:
        schedule.launch(family, lambda k: pointwise(k, work))

    def reduction(self, schedule: Schedule, work: Assignment) -> None:
        schedule.launch("reduction", lambda k: reduction(k, work))

    def scatter(self, schedule: Schedule, work: Assignment, combine: str | None) -> None:
        schedule.launch("scatter", lambda k: ordered.scatter(k, work, combine))

    def cumulate(self, schedule: Schedule, work: Assignment, combine: str, axis: int) -> None:
        schedule.launch("cumulate", lambda k: ordered.cumulate(k, work, combine, axis))

    def over_result(
        self, work: Assignment, family: str, result: Buffer, rows: Dim, columns: Dim
    ) -> Assignment | None:
        """A dot can also deal its columns out to heads, if no vector then spans two."""
        if (fused := work.over_matrix(result, rows, (columns,))) or family != "dot":
            return fused
        head = next((n for n, step in zip(work.shape, work.destination.strides, strict=True) if step == 1), 1)
        if not lower_products.holds_whole_vectors(head, self.target) or columns % head != 0:
            return None
        return work.over_matrix(result, rows, (columns // head, head))

    def epilogue(self, work: Assignment, result: Buffer, columns: Dim) -> Epilogue:
        return Epilogue(work, result, columns)

    def kernel(self, family: str, write: Callable[[Kernel], None]) -> tuple[str, Kernel]:
        k = Kernel(self.target, family)
        write(k)
        return self.library.add(k), k

    def listing(self, names: Iterable[str]) -> str:
        return self.library.assembly(names)
