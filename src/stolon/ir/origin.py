"""Where a node came from. A program records it too, so this imports nothing of the IR."""

from __future__ import annotations

from typing import NamedTuple

_GRADIENT = " (gradient)"


class Origin(NamedTuple):
    """The ONNX node that something came from, for errors and profiles."""

    name: str
    op_type: str

    @property
    def forward_name(self) -> str:
        return self.name.removesuffix(_GRADIENT)

    def of_gradient(self) -> Origin:
        return Origin(self.forward_name + _GRADIENT, self.op_type)

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r}"
