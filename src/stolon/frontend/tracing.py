"""Builds the IR of a Python function over `Value`s."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stolon.core.dims import Dim, symbol
from stolon.core.errors import InputError
from stolon.core.ports import Port
from stolon.frontend.halves import WideningBuilder
from stolon.ir.assumptions import Assumptions, Undecided
from stolon.ir.graph import Graph, Value
from stolon.ir.origin import Origin


class Traceable(NamedTuple):
    """`function` takes a value for each port. Sizes that have one name must be equal.

    The `donated` inputs, given by name, are state: the function's first results replace them, in that order.
    """

    name: str
    function: Callable[..., Sequence[Value]]
    inputs: Sequence[Port]
    donated: Sequence[str] = ()

    def trace(self, bindings: Mapping[str, int]) -> Graph:
        """`bindings` come from a run that no earlier variant served."""
        builder, named = WideningBuilder(Assumptions(bindings)), dict[str, Dim]()
        builder.enter(Origin(self.name, "function"), "")

        def size_of(declared: int | str | None, own: Dim) -> Dim:
            if not isinstance(declared, str):
                return own if declared is None else declared
            builder.assume.require_equal(own, named.setdefault(declared, own), f"the sizes {declared} differ")
            return named[declared]

        inputs = {}
        for index, port in enumerate(self.inputs):
            assert port.shape is not None, "a function's inputs have a known rank"
            shape = (size_of(size, symbol(f"in{index}.{axis}")) for axis, size in enumerate(port.shape))
            inputs[port.name] = builder.input(port.dtype, tuple(shape))
        try:
            results = self.function(*inputs.values())
        except Undecided:
            return builder.finish(None)
        states, given = [inputs[name] for name in self.donated], list(results[: len(self.donated)])
        if [x.dtype for x in states] != [x.dtype for x in given]:
            raise InputError(f"{self.name} must first give the new state, of the types {states}, not {given}")
        donations = tuple((list(inputs).index(name), output) for output, name in enumerate(self.donated))
        return replace(builder.finish(results), donations=donations)
