"""What the shared lowering asks of the CPU or of a GPU. One back end serves one device in one program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from stolon.codegen.assignment import Assignment
from stolon.codegen.lazy import Lazy
from stolon.codegen.terms import Buffer, Term
from stolon.core.dims import Dim
from stolon.ir.graph import Origin

if TYPE_CHECKING:
    from stolon.codegen.schedule import Schedule

# `rule(schedule, *operands, **attributes)`. A back end binds what else its rules need, such as the target.
Rule = Callable[..., Lazy]


class Written(Protocol):
    """What a launch needs to know of a kernel, once that has been written."""

    @property
    def arguments(self) -> Collection[Buffer | Dim]: ...
    @property
    def written(self) -> Collection[Buffer]: ...
    @property
    def in_place(self) -> Iterable[tuple[Buffer, Buffer]]: ...
    @property
    def checks(self) -> Collection[tuple[Origin, Dim]]: ...
    @property
    def units(self) -> Dim: ...
    @property
    def grain(self) -> Dim: ...
    @property
    def flops(self) -> Dim: ...
    @property
    def scratch_bytes(self) -> Dim: ...
    @property
    def divisible(self) -> tuple[Buffer, int] | None: ...


class Backend(Protocol):
    """The methods that take a schedule add launches to it: any number, with temporary buffers between them.

    Their work awaits no deferred result. A kernel's builder and its epilogue are of the back end's own types,
    which the shared code only passes along.
    """

    @property
    def device(self) -> str: ...

    @property
    def products(self) -> Mapping[str, Rule]:
        """For dot, conv, pool, attention and attention_gradient."""

    def has_room_for(self, terms: Sequence[Term]) -> bool:
        """Whether one kernel may take all the arguments that these need."""

    def pointwise(self, schedule: Schedule, work: Assignment, family: str) -> None:
        """In exactly one launch, which reads all of a point before it writes any of it."""

    def reduction(self, schedule: Schedule, work: Assignment) -> None: ...

    def scatter(self, schedule: Schedule, work: Assignment, combine: str | None) -> None: ...

    def cumulate(self, schedule: Schedule, work: Assignment, combine: str, axis: int) -> None: ...

    def over_result(
        self, work: Assignment, family: str, result: Buffer, rows: Dim, columns: Dim
    ) -> Assignment | None:
        """`work` as the kernel that makes the matrix `result` would do it, or None if that cannot."""

    def epilogue(self, work: Assignment, result: Buffer, columns: Dim) -> Any:
        """What a deferred kernel is given, to finish its results with."""

    def kernel(self, family: str, write: Callable[[Any], None]) -> tuple[str, Written]:
        """Has a kernel written, and adds it to the library. Equal kernels share a name."""

    def listing(self, names: Iterable[str]) -> str:
        """The code of some kernels, for people to read."""
