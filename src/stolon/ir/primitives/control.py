"""Branches and loops that depend on data.

`bodies` names graphs of their own. Whoever runs one of these primitives adds the attribute `call`, which
runs a body. A body takes its parameters and then the values that it captures. If a loop is `counted`,
the last of those is the counter of the random operators, which ends with the turn.
"""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from stolon.core.dtypes import I64, Array, DType
from stolon.ir.primitive import Call, Kind, Primitive

_Row: TypeAlias = tuple[DType, tuple[int, ...]]  # what an iteration would have added to a scan output


def _if(
    condition: Array, *captured: Array, bodies: tuple[str, str], split: int, call: Call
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
) -> tuple[Array, ...]:
    """`ranks` are those in which the body takes the iteration's number and the condition."""
    state, captured = operands[:carried], operands[carried:]
    count, going = trips.item(), np.ones((1,) * ranks[1], bool)
    gathered: list[Sequence[Array]] = []
    for iteration in itertools.count():
        if iteration >= count or not condition.item():
            break
        captured = _in_turn(captured, iteration) if counted else captured
        condition, *results = call(
            bodies[0], [np.array(iteration, I64, ndmin=ranks[0]), going, *state, *captured]
        )
        state = tuple(results[:carried])
        if rows:
            gathered.append(results[carried:])
    return (*state, *_stacked(gathered, rows))


def _scan(
    *operands: Array,
    bodies: tuple[str],
    carried: int,
    scanned: int,
    rows: tuple[_Row, ...],
    counted: bool,
    call: Call,
) -> tuple[Array, ...]:
    state, sources, captured = operands[:carried], operands[carried:][:scanned], operands[carried + scanned :]
    gathered: list[Sequence[Array]] = []
    for index in range(len(sources[0])):
        captured = _in_turn(captured, index) if counted else captured
        results = call(bodies[0], [*state, *(source[index, ...] for source in sources), *captured])
        state = tuple(results[:carried])
        gathered.append(results[carried:])
    return (*state, *_stacked(gathered, rows))


def _in_turn(captured: tuple[Array, ...], turn: int) -> tuple[Array, ...]:
    return (*captured[:-1], np.append(captured[-1][:-1], turn))


def _stacked(gathered: Sequence[Sequence[Array]], rows: tuple[_Row, ...]) -> list[Array]:
    if not gathered:
        return [np.empty((0, *shape), dtype) for dtype, shape in rows]
    columns = list(zip(*gathered, strict=True))
    for column in columns:
        if len(shapes := {row.shape for row in column}) > 1:
            raise ValueError(f"a scan output must keep its shape, but had {sorted(shapes)[:2]}")
    return [np.stack(column) for column in columns]


PRIMITIVES = (
    Primitive("if", Kind.HOST, None, _if, random=True),
    Primitive("loop", Kind.HOST, None, _loop, random=True),
    Primitive("scan", Kind.HOST, None, _scan, random=True),
)
