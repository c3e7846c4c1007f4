"""Branches and loops that depend on data.

`bodies` names graphs of their own. Whoever runs one of these primitives adds the attributes `call`, which
runs a body, and `empty`. A body takes its parameters and then the values that it captures. If a loop is
`counted`, the last of those is the counter of the random operators, which ends with the turn.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from stolon.core.dtypes import I64, Array, DType
from stolon.ir.primitive import Call, Empty, Kind, Primitive

_Row: TypeAlias = tuple[DType, tuple[int, ...]]  # what an iteration would have added to a scan output


def steering_operands(op: str, attrs: Mapping[str, Any], count: int) -> list[int]:
    """Those that the host itself reads: the number of turns, the condition and the counter."""
    return [*range({"if": 1, "loop": 2}.get(op, 0)), *([count - 1] if attrs.get("counted") else [])]


def _if(
    condition: Array, *captured: Array, bodies: tuple[str, str], split: int, call: Call, empty: Empty
) -> tuple[Array, ...]:
    """The first body captures the operands before `split`, and the second the rest."""
    return tuple(call(bodies[0], captured[:split]) if condition.item() else call(bodies[1], captured[split:]))


def _loop(
    trips: Array,
    condition: Array,
    *operands: Array,
    bodies: tuple[str],
    carried: int,
    ranks: tuple[int, int],
    rows: tuple[_Row, ...],
    counted: bool,
    call: Call,
    empty: Empty,
    most_turns: int | None = None,
) -> tuple[Array, ...]:
    """`ranks` are those in which the body takes the iteration's number and the condition.

    `most_turns` repeats `trips` if that is a constant or follows from sizes, to foresee memory by.
    """
    state, captured = operands[:carried], operands[carried:]
    going = np.ones((1,) * ranks[1], bool)
    columns = [_Column(row, empty) for row in rows]
    for iteration in range(trips.item()):
        if not condition.item():
            break
        captured = _in_turn(captured, iteration) if counted else captured
        condition, *results = call(
            bodies[0], [np.array(iteration, I64, ndmin=ranks[0]), going, *state, *captured]
        )
        state = _gather(results, carried, columns)
    return (*state, *(column.stacked() for column in columns))


def _scan(
    *operands: Array,
    bodies: tuple[str],
    carried: int,
    scanned: int,
    rows: tuple[_Row, ...],
    counted: bool,
    call: Call,
    empty: Empty,
) -> tuple[Array, ...]:
    state, sources, captured = operands[:carried], operands[carried:][:scanned], operands[carried + scanned :]
    columns = [_Column(row, empty, len(sources[0])) for row in rows]
    for index in range(len(sources[0])):
        captured = _in_turn(captured, index) if counted else captured
        results = call(bodies[0], [*state, *(source[index, ...] for source in sources), *captured])
        state = _gather(results, carried, columns)
    return (*state, *(column.stacked() for column in columns))


def _gather(results: list[Array], carried: int, columns: list["_Column"]) -> tuple[Array, ...]:
    """Moves a turn's rows to their columns, and gives the carried values."""
    for column in columns:
        column.append(results.pop(carried))
    return tuple(results[:carried])


def _in_turn(captured: tuple[Array, ...], turn: int) -> tuple[Array, ...]:
    return (*captured[:-1], np.append(captured[-1][:-1], turn))


class _Column:
    """A scan output. It grows by blocks, so that no row is an object of its own, or is moved twice."""

    def __init__(self, row: _Row, empty: Empty, length: int = 1) -> None:
        self._row, self._empty, self._least = row, empty, length
        self._blocks: list[Array] = []
        self._count = self._free = 0

    def append(self, row: Array) -> None:
        if self._blocks and row.shape != self._row[1]:
            raise ValueError(
                f"a scan output must keep its shape, but had {sorted([self._row[1], row.shape])}"
            )
        if not self._free:
            self._row, self._free = (row.dtype, row.shape), max(self._least, self._count // 4)
            self._blocks.append(self._empty((self._free, *row.shape), row.dtype))
        self._blocks[-1][-self._free, ...][...] = row
        self._count, self._free = self._count + 1, self._free - 1

    def stacked(self) -> Array:
        (dtype, shape), blocks, self._blocks = self._row, self._blocks, []
        if len(blocks) == 1:
            return blocks[0]
        whole, start = self._empty((self._count, *shape), dtype), 0
        for block in blocks:
            rows = block[: self._count - start]
            whole[start : start + len(rows)][...] = rows
            start += len(rows)
        return whole


PRIMITIVES = (
    Primitive("if", Kind.HOST, None, _if, random=True),
    Primitive("loop", Kind.HOST, None, _loop, random=True),
    Primitive("scan", Kind.HOST, None, _scan, random=True),
)
