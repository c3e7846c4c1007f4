"""A function under construction. Loops and branches are `with` blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stolon.backends.cpu.target import Target
from stolon.codegen.llvm.registers import Index, Number, Reg, literal, type_name
from stolon.core.dtypes import I64, DType


class Unit(NamedTuple):
    """A finished function: its LLVM text, and the declarations of what it calls."""

    name: str
    definition: str
    declarations: dict[str, str]


class Function:
    """Takes `arity` 64-bit integers, addresses among them, and returns one."""

    def __init__(self, target: Target, arity: int) -> None:
        self.target = target
        self.parameters = [Reg(self, I64, 1, f"%p{i}") for i in range(arity)]
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._names = 0

    def finish(self, name: str) -> Unit:
        head = f"define i64 @{name}({', '.join(map(str, self.parameters))}) nounwind noinline {{"
        return Unit(
            name, "\n".join([head, *self._prologue, *self._lines, "ret i64 0", "}"]), self._declarations
        )

    # Values

    def emit(self, dtype: DType, lanes: int, instruction: str) -> Reg:
        return Reg(self, dtype, lanes, self.assign(instruction))

    def assign(self, instruction: str) -> str:
        name = f"%v{self._fresh()}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def constant(self, value: float, dtype: DType, lanes: int = 1) -> Reg:
        text = literal(value, dtype)
        return Reg(self, dtype, lanes, text if lanes == 1 else f"splat ({type_name(dtype)} {text})")

    def vector(self, values: Sequence[float], dtype: DType) -> Reg:
        elements = ", ".join(f"{type_name(dtype)} {literal(value, dtype)}" for value in values)
        return Reg(self, dtype, len(values), f"<{elements}>")

    def index(self, value: Index) -> Reg:
        return value if isinstance(value, Reg) else self.constant(value, I64)

    def variable(self, initial: Reg | int) -> "Variable":
        return Variable(self.index(initial))

    def stack(self, llvm_type: str) -> str:
        with self.prologue():
            return self.assign(f"alloca {llvm_type}, align 64")

    def call(
        self, name: str, arguments: Sequence[Reg | int | str], dtype: DType = I64, lanes: int = 1
    ) -> Reg:
        """An argument given as text is a typed LLVM operand, such as `ptr %v1`."""
        return self.emit(dtype, lanes, self._call(type_name(dtype, lanes), name, arguments))

    def call_void(self, name: str, arguments: Sequence[Reg | int | str]) -> None:
        self.do(self._call("void", name, arguments))

    def _call(self, result: str, name: str, arguments: Sequence[Reg | int | str]) -> str:
        operands = [x if isinstance(x, str) else str(self.index(x)) for x in arguments]
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in operands]
        self._declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        return f"call {result} @{name}({', '.join(operands)})"

    # Control

    @contextmanager
    def prologue(self) -> Iterator[None]:
        """Emit at the start of the function, where the results are visible to all of it."""
        body, self._lines = self._lines, self._prologue
        yield
        self._lines = body

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        then, end = self._label(), self._label()
        self._lines += [f"br {condition}, label %{then}, label %{end}", f"{then}:"]
        yield
        self._lines += [f"br label %{end}", f"{end}:"]

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Reg], None]]:
        """Loop until the yielded function, `leave_if`, is given a true condition."""
        start, end = self._label(), self._label()

        def leave_if(condition: Reg) -> None:
            stay = self._label()
            self._lines += [f"br {condition}, label %{end}, label %{stay}", f"{stay}:"]

        self._lines += [f"br label %{start}", f"{start}:"]
        yield leave_if
        self._lines += [f"br label %{start}", f"{end}:"]

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Reg]:
        counter = self.variable(start)
        with self.repeat() as leave_if:
            position = counter.get()
            leave_if(position >= stop)
            yield position
            counter.set(position + step)

    def return_if(self, condition: Reg, value: Index) -> None:
        with self.when(condition):
            self._lines += [f"ret {self.index(value)}", f"{self._label()}:"]

    def _label(self) -> str:
        return f"b{self._fresh()}"

    def _fresh(self) -> int:
        self._names += 1
        return self._names


class Variable:
    """A value that changes in loops and branches. It ends up in a register."""

    def __init__(self, initial: Reg) -> None:
        self._like = initial
        self._slot = initial.function.stack(initial.type)
        self.set(initial)

    def get(self) -> Reg:
        like = self._like
        return like.function.emit(like.dtype, like.lanes, f"load {like.type}, ptr {self._slot}")

    def set(self, value: Number) -> None:
        value = value.splat(self._like.lanes) if isinstance(value, Reg) else self._like.like(value)
        assert value.dtype == self._like.dtype
        self._like.function.do(f"store {value}, ptr {self._slot}")
