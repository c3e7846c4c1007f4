"""The body of a C function, written a statement at a time. Loops and branches are `with` blocks."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from stolon.codegen.gpu.memory import Variable
from stolon.codegen.gpu.values import INDEX, Condition, Index, Value, c_type, literal
from stolon.core.dtypes import BOOL, DType


class Function:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.largest_index = 0  # of the constants
        self._numbers = itertools.count()
        self._depth = 1

    def emit(self, statement: str) -> None:
        self.lines.append("  " * self._depth + statement)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def let(self, dtype: DType, expression: str) -> Value:
        name = self.name("v")
        self.emit(f"{c_type(dtype)} {name} = {expression};")
        return Value(self, name, dtype)

    def call(self, function: str, result: DType, *arguments: Value) -> Value:
        return self.let(result, f"{function}({', '.join(map(str, arguments))})")

    def constant(self, number: float, dtype: DType) -> Value:
        if dtype == INDEX:
            self.largest_index = max(self.largest_index, abs(int(number)))
        return Value(self, literal(number, dtype), dtype)

    def index(self, index: Index) -> Value:
        return self.constant(0, INDEX).like(index)

    def condition(self, condition: Condition) -> Value:
        return self.constant(False, BOOL).like(condition)

    def variable(self, initial: Index) -> Variable:
        return Variable(initial if isinstance(initial, Value) else self.index(initial))

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, *, unroll: bool | int = False
    ) -> Iterator[Value]:
        """`unroll` is a factor, or True for all of a loop with constant bounds."""
        i = self.name("j")  # `i8` and its like are types
        if unroll:
            self.emit("#pragma unroll" if unroll is True else f"#pragma unroll {unroll}")
        first, end, stride = map(self.index, (start, stop, step))
        with self._block(f"for (idx {i} = {first}; {i} < {end}; {i} += {stride})"):
            yield Value(self, i, INDEX)

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        if condition is True:
            yield
        else:
            with self._block(f"if ({self.condition(condition)})"):
                yield

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self.emit(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.emit("}")
