"""What the shared lowering asks of the CPU or of a GPU. One back end serves one device in one program."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from stolon.codegen.builder.kernel import Kernel
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.epilogue import Epilogue
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer, Term
from stolon.core.dims import Dim

Rule: TypeAlias = Callable[..., Lazy]  # `rule(schedule, *operands, **attributes)`
AddLaunch: TypeAlias = Callable[..., None]  # `Schedule.launch`


class Backend(ABC):
    """Its kernels and its epilogues are of its own types, which the shared code only passes along."""

    rules: Mapping[str, Rule]  # for dot, conv, pool, attention and attention_gradient
    # Each writes one kernel. `pointwise` reads all of a point before it writes any of it.
    pointwise: Callable[[Any, Assignment], None]
    scatter: Callable[[Any, Assignment, str | None], None]
    cumulate: Callable[[Any, Assignment, str, int], None]
    epilogue: type[Epilogue]

    def __init__(self, device: str) -> None:
        self.device = device
        self._names: dict[str, str] = {}

    def add(self, k: Kernel) -> str:
        """Takes a kernel that has been written. Gives its name, which it shares with any equal one."""
        text = k.text("")
        if text not in self._names:
            self._names[text] = f"{k.family}_{len(self._names)}"
            self._define(self._names[text], k)
        return self._names[text]

    def has_room_for(self, terms: Sequence[Term]) -> bool:
        """Whether one kernel may take all the arguments that these need."""
        return True

    def over_result(
        self, work: Assignment, family: str, result: Buffer, rows: Dim, columns: Dim
    ) -> Assignment | None:
        """`work` as the kernel that makes the matrix `result` would do it, or None if that cannot."""
        return work.over_matrix(result, rows, (columns,))

    def joined(self, steps: list[Any]) -> list[Any]:
        """A schedule's steps, with any of its kernels that are better run as one."""
        return steps

    @abstractmethod
    def reduction(self, launch: AddLaunch, work: Assignment) -> None:
        """In any number of launches, with temporary buffers between them."""

    @abstractmethod
    def new_kernel(self, family: str) -> Kernel: ...

    @abstractmethod
    def listing(self, names: Iterable[str]) -> str:
        """The code of some kernels, for people to read."""

    @abstractmethod
    def _define(self, name: str, k: Any) -> None: ...
