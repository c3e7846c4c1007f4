"""Lowers `recur` to launches that the native driver repeats.

No state is updated in place. Each step reads one row of a history and writes the next, through cursors
that the driver moves, so the body's kernels are ordinary ones that know nothing of the loop.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Access, Cursor
from stolon.codegen.schedule.schedule import KernelStep, RepeatStep, Schedule
from stolon.ir.graph import Graph, Node, Value

# Lowers a graph on the given inputs, writes some values to the given places, and returns the outputs.
Walk = Callable[[Schedule, Graph, Sequence[Lazy], Mapping[Value, Lazy]], list[Lazy]]


def recur(schedule: Schedule, node: Node, operands: list[Lazy], walk: Walk) -> Lazy:
    body, shape = node.attrs["body"], node.output.shape
    states, steps = len(body.outputs), shape[1] - 1
    result = Lazy.empty(node.output.dtype, shape)
    histories = [_row(result, index) for index in range(states)]
    for history, initial in zip(histories, operands, strict=False):
        schedule.assign(initial, _row(history, 0))

    # Whatever is still to compute would otherwise be computed at every step.
    others = [schedule.store(x, inner=-1 if x.shape else None) for x in operands[states:]]
    stepped, fixed = others[: node.attrs["sequences"]], others[node.attrs["sequences"] :]
    inputs = [*map(_current_row, (*histories, *stepped)), *fixed]
    following = [_current_row(history, ahead=1) for history in histories]
    inner = Schedule(schedule.backend, repeated=True)
    outputs = walk(inner, body, inputs, dict(zip(body.outputs, following, strict=True)))
    for output, place in zip(outputs, following, strict=True):
        if output is not place:  # an input passed through, or one value for two states
            inner.assign(output, place)
    kernels = [step for step in inner.steps if isinstance(step, KernelStep)]
    assert len(kernels) == len(inner.steps), "only kernels can be repeated"
    schedule.steps.append(RepeatStep(steps, kernels))
    return result


def _row(rows: Lazy, index: int) -> Lazy:
    offset, (stride, *strides) = rows.access.offset, rows.access.strides
    return Lazy(rows.shape[1:], replace(rows.access, offset=offset + index * stride, strides=tuple(strides)))


def _current_row(rows: Lazy, ahead: int = 0) -> Lazy:
    row, whole = _row(rows, ahead), rows.buffer
    cursor = Cursor(
        whole.dtype, whole.count, whole=whole, start=row.access.offset, step=rows.access.strides[0]
    )
    return Lazy(row.shape, Access(cursor, 0, row.access.strides))
