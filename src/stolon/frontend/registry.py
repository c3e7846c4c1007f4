"""How an ONNX operator is declared: a function from values to values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from stolon.frontend.signatures import checked
from stolon.ir.assumptions import Assumptions
from stolon.ir.graph import Builder, Value


@dataclass(frozen=True)
class Context:
    """What an operator may need beside its inputs and attributes."""

    builder: Builder
    op_type: str
    opset: int  # of the operator's own domain
    wanted: tuple[bool, ...]  # for each output, whether it has a name
    counter: Value | None = None  # of the random operators, if the program has one

    @property
    def output_count(self) -> int:
        return len(self.wanted)

    @property
    def assume(self) -> Assumptions:
        return self.builder.assume


Lowering = Callable[..., Any]
_L = TypeVar("_L", bound=Lowering)

# (domain, operator) -> the first opset that it serves -> lowering. Filled on import, and constant after.
OPERATORS: dict[tuple[str, str], dict[int, Lowering]] = {}


def operator(*names: str, since: int = 1, domain: str = "") -> Callable[[_L], _L]:
    """Declare the meaning of operators from opset `since` up to the next declaration.

    The function takes a `Context`, then the inputs (None for one that is left out), then the
    attributes by keyword, in snake case. A node that does not fit its annotations is refused. It returns a
    value or a sequence of them.
    """

    def register(lowering: _L) -> _L:
        for name in names:
            OPERATORS.setdefault((domain, name), {})[since] = checked(lowering)
        return lowering

    return register


def find(domain: str, name: str, opset: int) -> Lowering | None:
    versions = OPERATORS.get((domain, name), {})
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else versions[since]
