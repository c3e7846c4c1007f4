"""Turns instructions into the words of a launch table."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from stolon.backends.cpu.abi import FIRST_RECORD, OPERANDS, Opcode, Record, When
from stolon.backends.cpu.instructions import (
    Assign,
    Halt,
    Instruction,
    Jump,
    Label,
    Load,
    Reverse,
    Store,
    range_of,
)
from stolon.core.dims import Call, Dim, Expr, Monomial, Symbol, symbol, symbols_in
from stolon.program.program import Address, Launch

_FAILING = {
    "==": When.LESS | When.GREATER,
    "!=": When.EQUAL,
    "<=": When.GREATER,
    ">": When.LESS | When.EQUAL,
}
_CALLS = {"floordiv": Opcode.DIVIDE, "min": Opcode.MINIMUM, "max": Opcode.MAXIMUM}

Word: TypeAlias = Dim | Address  # which depends on no register, so Python works it out before the run


class Encoding:
    """The records come first, and then the cells that their operations read and write.

    A `Label` stands for the position of a word, whether that is a cell or the target of a jump.
    """

    def __init__(self, instructions: Sequence[Instruction], address_of: Callable[[str], int]) -> None:
        self.launches: dict[int, Launch] = {}  # by position, as the halts are
        self.halts: dict[int, Halt] = {}
        self.computed: dict[Dim, None] = {}  # all that the driver works out
        self._address_of = address_of
        self._words: list[Word | Label] = [0] * FIRST_RECORD
        self._positions: dict[Label, int] = {}
        self._cells: dict[Label, Word] = {}
        self._constants: dict[Word, Label] = {}
        self._calls: dict[Call, Label] = {}  # those whose values are at hand
        names = dict.fromkeys(x.register for x in instructions if isinstance(x, Assign | Load))
        self._registers = {name: self._cell() for name in names}
        for instruction in instructions:
            self._encode(instruction)
        self._words.append(int(Opcode.END))
        for cell, word in self._cells.items():
            self._positions[cell] = len(self._words)
            self._words.append(word)
        self.words = [self._positions[x] if isinstance(x, Label) else x for x in self._words]
        self.registers = {name: self._positions[cell] for name, cell in self._registers.items()}

    def _encode(self, instruction: Instruction) -> None:
        match instruction:
            case Launch():
                self._launch(instruction)
            case Label():
                self._positions[instruction] = len(self._words)
            case Jump(target, None):
                self._operation(Opcode.JUMP, target, 0, 0, int(~When(0)))
            case Jump(target, guard) if guard:
                sides = self._value(guard.left), self._value(guard.right)
                self._operation(Opcode.JUMP, target, *sides, int(_FAILING[guard.relation]))
            case Assign(register, value):
                self._compute(value, self._registers[register])
            case Load(register, source, dtype):
                self._operation(
                    Opcode.LOAD, self._registers[register], self._value(source), 0, dtype.itemsize
                )
            case Store(destination, value):
                self._operation(Opcode.STORE, 0, self._value(destination), self._value(value))
            case Halt(register):
                checked = [0, 1, 0] if register is None else map(symbol, (register, *range_of(register)))
                self.halts[len(self._words)] = instruction
                self._operation(Opcode.HALT, 0, *map(self._value, checked))
            case Reverse(number):
                self._operation(Opcode.REVERSE, 0, self._value(number))
        if isinstance(instruction, Label | Assign | Load | Halt):
            self._calls.clear()

    def _launch(self, launch: Launch) -> None:
        head = [self._address_of(launch.kernel), Record.ARGUMENTS + len(launch.arguments)]
        record: list[Word] = [*head, launch.units, launch.grain, 0, 0, *launch.arguments]
        varying = {i: Label() for i, x in enumerate(record) if self._varies(x)} if self._registers else {}
        for index, place in varying.items():
            self._compute(record[index], place)
        self.launches[start := len(self._words)] = launch
        self._words += record
        for index, place in varying.items():
            self._positions[place], self._words[start + index] = start + index, 0

    def _value(self, word: Word) -> Label:
        if not self._varies(word):
            if word not in self._constants:
                self._constants[word] = self._cell(word)
            return self._constants[word]
        if isinstance(word, Expr) and word.terms[0][1] == len(word.terms) == len(word.terms[0][0]) == 1:
            self.computed[word] = None
            return self._atom(word.terms[0][0][0])
        return self._compute(word, self._cell())

    def _compute(self, word: Word, result: Label) -> Label:
        """A term at a time, each with all that is known before the run as one coefficient."""
        dim = word.start if isinstance(word, Address) else word
        self.computed[dim] = None
        coefficients: defaultdict[Monomial, Dim] = defaultdict(int)
        for atoms, factor in dim.terms if isinstance(dim, Expr) else [((), dim)]:
            known = tuple(atom for atom in atoms if not self._varies(Expr((((atom,), 1),))))
            varying = tuple(atom for atom in atoms if atom not in known)
            coefficients[varying] += Expr(((known, factor),)) if known else factor
        start, zero = coefficients.pop((), 0), self._value(0)
        total = self._value(word._replace(start=start) if isinstance(word, Address) else start)
        terms = [[self._value(x), *map(self._atom, atoms)] for atoms, x in coefficients.items()]
        terms = terms or [[zero, zero]]
        for term in terms:
            product, *others, last = term
            for other in others:
                product = self._operation(Opcode.MULTIPLY_ADD, self._cell(), product, other, zero)
            destination = result if term is terms[-1] else self._cell()
            total = self._operation(Opcode.MULTIPLY_ADD, destination, product, last, total)
        return result

    def _atom(self, atom: Symbol | Call) -> Label:
        if isinstance(atom, Symbol):
            return self._registers[atom.name]
        if atom not in self._calls:
            operands = self._value(atom.left), self._value(atom.right)
            self._calls[atom] = self._operation(_CALLS[atom.function], self._cell(), *operands)
        return self._calls[atom]

    def _varies(self, word: Word) -> bool:
        dim = word.start if isinstance(word, Address) else word
        return isinstance(dim, Expr) and not self._registers.keys().isdisjoint(symbols_in(dim))

    def _operation(self, opcode: Opcode, target: Label | int, *operands: Label | int) -> Label:
        self._words += [int(opcode), target, *operands, *[0] * (OPERANDS - len(operands))]
        return target if isinstance(target, Label) else Label()

    def _cell(self, word: Word = 0) -> Label:
        self._cells[cell := Label()] = word
        return cell
