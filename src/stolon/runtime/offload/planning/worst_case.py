"""A room that is enough whatever the data, for a program whose sizes depend on it.

It follows the steps with each such size at its bound. Only a run that has been refused asks for it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from stolon.core.boxes import unbox
from stolon.core.dims import Dim, evaluate, symbols_in
from stolon.core.dtypes import BOX, I64, Array
from stolon.core.guards import Bindings
from stolon.memory.pool import paged
from stolon.program.program import HostCall, Operand
from stolon.runtime.executor.executable import Executable
from stolon.runtime.executor.host_actor import blank, temporary_bytes
from stolon.runtime.offload.account import ARRAY_OVERHEAD
from stolon.runtime.offload.planning.plans import planner_of

UNBOUNDED = 1 << 48  # stands for a size with no bound
MOST_BYTES = 1 << 40  # more is as good as no bound
MOST_TURNS_FOLLOWED = 64
MOST_TURNS, GUESSED_TURNS = 2**31 - 1, 16  # exporters count a `while` loop to the largest integer


class _Extremes(Bindings):
    def __missing__(self, name: str) -> int:
        return UNBOUNDED


class _Largest(NamedTuple):
    """The most that a value can be. A sequence has a first axis more, for its items."""

    shape: tuple[int, ...]
    itemsize: int
    is_sequence: bool = False
    number: int | None = None  # a feed that may be a trip count

    @property
    def nbytes(self) -> int:
        items = self.shape[0] if self.is_sequence else 1
        return paged(math.prod(self.shape) * self.itemsize + items * 2 * ARRAY_OVERHEAD)


def worst_case_bytes(executable: Executable, inputs: Sequence[Array], bindings: Bindings) -> int:
    """0 if no size depends on data, or if one has no bound. A loop with none is allowed a few turns."""
    if planner_of(executable).is_complete(bindings):
        return 0
    with suppress(MemoryError, OverflowError, ValueError):
        return _follow(executable, [*map(_fed, inputs)], bindings)[0]
    return 0


def _follow(
    executable: Executable, inputs: Sequence[_Largest], known: Bindings
) -> tuple[int, list[_Largest]]:
    """The most memory at once, and the outputs."""
    program, segments, values = executable.program, planner_of(executable).segments, dict(enumerate(inputs))
    if program.outputs is None:
        raise OverflowError("the rest of the program is not compiled yet")
    bindings = _Extremes(known)
    for index, value in enumerate(inputs):
        _observe(bindings, f"in{index}", value)
    last_uses = {slot: position for position, step in enumerate(program.steps) for slot in step.reads}
    last_uses |= dict.fromkeys(program.output_slots, len(program.steps))
    users = defaultdict[str, list[Dim]](list)
    for each in program.slots:
        for name in symbols_in(each.size):
            users[name].append(each.size)

    def largest(operand: Operand) -> _Largest:
        slot = program.slots[operand.slot]
        shape = tuple(max(evaluate(size, bindings), 0) for size in operand.shape)
        value = values.get(operand.slot, _Largest(shape, slot.dtype.itemsize))
        return value if slot.dtype == BOX else value._replace(shape=shape)

    def nbytes(slot: int) -> int:
        return largest(Operand(slot, (program.slots[slot].size,))).nbytes

    alive, peak = dict[int, int](), 0
    for position, step in enumerate(program.steps):
        passing = 0
        if isinstance(step, HostCall) and step.op == "bind":
            _bind(step, bindings, users)
        elif isinstance(step, HostCall):
            passing, results = _call(executable, step, [*map(largest, step.operands)], bindings)
            passing += sum(nbytes(slot) for slot in step.reads if program.slots[slot].weight is not None)
            for index, (slot, result) in enumerate(zip(step.creates, results, strict=False)):
                values[slot] = result
                _observe(bindings, f"{step.label}/{index}", result)
        alive |= {slot: nbytes(slot) for slot in step.creates}
        if planner := segments.get(position):
            # Smaller sizes can take more: their arena has other gaps, and a partial sort has a third buffer.
            is_exact = known.keys() >= set(planner.symbols)
            passing = planner.bare(bindings).nbytes * (1 if is_exact else 2)
        if (peak := max(peak, sum(alive.values()) + passing)) > MOST_BYTES:
            raise OverflowError("a size has no bound")
        alive = {slot: size for slot, size in alive.items() if last_uses.get(slot, position) > position}
    copies = sum(nbytes(x) for i, x in enumerate(program.output_slots) if executable.handed_over.get(x) != i)
    return max(peak, sum(alive.values()) + copies), [*map(largest, program.outputs)]


def _observe(bindings: Bindings, name: str, value: _Largest) -> None:
    bindings.update({f"{name}.{axis}": size for axis, size in enumerate(value.shape)})


def _bind(step: HostCall, bindings: Bindings, users: dict[str, list[Dim]]) -> None:
    """Each symbol takes the end of its range that needs more. For the start of a slice, that is 0."""
    for index in range(math.prod(evaluate(size, bindings) for size in step.operands[0].shape)):
        if (name := f"{step.label}[{index}]") not in bindings:
            limits = (x.right for x in step.guards if x.error and x.relation == "<=" and str(x.left) == name)
            totals = {}
            for end in (min([UNBOUNDED, *(evaluate(x, bindings) for x in limits)]), 0):
                bindings[name] = end
                totals[end] = sum(max(evaluate(size, bindings), 0) for size in users[name])
            bindings[name] = max(totals, key=totals.__getitem__)


def _call(
    executable: Executable, step: HostCall, operands: list[_Largest], bindings: Bindings
) -> tuple[int, list[_Largest]]:
    """What it needs beside its results, and those of them that its types do not give."""

    def body(index: int, inputs: Sequence[_Largest]) -> tuple[int, list[_Largest]]:
        variants = executable.variants_of(step.bodies[index])
        whole = [x for x in variants if x.program.outputs is not None] or variants
        return _either(_follow(variant, inputs, {}) for variant in whole)

    slots, attrs = executable.program.slots, step.attrs
    if step.op == "if":
        return _either([body(0, operands[1:][: attrs["split"]]), body(1, operands[1:][attrs["split"] :])])
    if step.op == "loop":
        counters = [_Largest((1,) * rank, 8) for rank in attrs["ranks"]]
        trips = operands[0].number
        turns = evaluate(attrs.get("most_turns", UNBOUNDED), bindings) if trips is None else trips

        def turn(inputs: Sequence[_Largest]) -> tuple[int, list[_Largest]]:
            need, (_, *results) = body(0, [*counters, *inputs])
            return need, results

        turns = max(turns, 0) if turns < MOST_TURNS else GUESSED_TURNS
        return _repeat(turn, turns, operands[2:], attrs["carried"])
    if step.op == "scan":
        scanned = range(attrs["carried"], attrs["carried"] + attrs["scanned"])
        rows = [_Largest(x.shape[1:], x.itemsize) if i in scanned else x for i, x in enumerate(operands)]
        return _repeat(lambda inputs: body(0, inputs), operands[scanned[0]].shape[0], rows, attrs["carried"])
    if step.op in _SEQUENCES:
        return 0, [_SEQUENCES[step.op](*operands, **attrs)]
    blanks = [blank(x.shape, slots[slot].dtype) for x, slot in zip(operands, step.reads, strict=True)]
    temporary = temporary_bytes(step, blanks, bindings)
    return temporary, [_Largest((temporary,), 1) for slot in step.creates if slots[slot].dtype == BOX]


def _repeat(
    turn: Callable[[Sequence[_Largest]], tuple[int, list[_Largest]]],
    turns: int,
    inputs: list[_Largest],
    carried: int,
) -> tuple[int, list[_Largest]]:
    """Carried values are followed until they stop growing, or grow by the same twice and so will go on."""
    state, growth, left = [x._replace(number=None) for x in inputs[:carried]], None, turns
    for _ in range(MOST_TURNS_FOLLOWED):
        need, results = turn([*state, *inputs[carried:]])
        after = [*map(_joint, state, results)]
        steps = [
            [b - a for a, b in zip_longest(x.shape, y.shape, fillvalue=0)]
            for x, y in zip(state, after, strict=True)
        ]
        if not left or after == state:
            columns = [_Largest((turns, *row.shape), row.itemsize) for row in results[carried:]]
            return need + sum(x.nbytes for x in (*state, *columns, *columns)), [*state, *columns]
        skipped = left - 1 if steps == growth else 0
        sizes = (
            [a + skipped * b for a, b in zip(x.shape, step, strict=True)]
            for x, step in zip(after, steps, strict=True)
        )
        state = [x._replace(shape=tuple(shape)) for x, shape in zip(after, sizes, strict=True)]
        growth, left = steps, left - 1 - skipped
    raise OverflowError("a carried value grows ever faster")


def _either(ways: Iterable[tuple[int, list[_Largest]]]) -> tuple[int, list[_Largest]]:
    needs, results = zip(*ways, strict=True)
    return max(needs), [_joint(*each) for each in zip(*results, strict=True)]


def _joint(*values: _Largest) -> _Largest:
    shape = tuple(map(max, zip_longest(*(x.shape for x in values), fillvalue=0)))
    return _Largest(shape, max((x.itemsize for x in values), default=1), any(x.is_sequence for x in values))


def _fed(array: Array) -> _Largest:
    if isinstance(items := unbox(array), list):
        return _sequence(*(_Largest(x.shape, x.itemsize) for x in items if isinstance(x, np.ndarray)))
    is_count = isinstance(array, np.ndarray) and array.dtype == I64 and array.size == 1
    return _Largest(array.shape, array.dtype.itemsize, number=array.item() if is_count else None)


def _sequence(*items: _Largest) -> _Largest:
    item = _joint(*items)
    return _Largest((len(items), *item.shape), item.itemsize, is_sequence=True)


def _insert(sequence: _Largest, item: _Largest, *_: _Largest) -> _Largest:
    return _joint(sequence, _Largest((sequence.shape[0] + 1, *item.shape), item.itemsize))


def _split(x: _Largest, sizes: _Largest, *, axis: int, squeeze: bool, longest: int | None) -> _Largest:
    whole, longest = x.shape[axis], longest or (None if sizes.shape else sizes.number)
    count = sizes.shape[0] if sizes.shape else -(-whole // (longest or 1))
    part = () if squeeze else (min(longest or whole, whole),)
    return _Largest((count, *x.shape[:axis], *part, *x.shape[axis + 1 :]), x.itemsize, is_sequence=True)


def _join(sequence: _Largest, *, axis: int, new_axis: bool) -> _Largest:
    count, *shape = sequence.shape
    if new_axis or not shape:
        shape.insert(axis % (len(shape) + 1), count)
    else:
        shape[axis % len(shape)] *= count
    return _Largest(tuple(shape), sequence.itemsize)


_SEQUENCES: dict[str, Callable[..., _Largest]] = {
    "sequence": _sequence,
    "sequence_insert": _insert,
    "sequence_erase": lambda sequence, _: sequence,
    "sequence_at": lambda sequence, _: _Largest(sequence.shape[1:], sequence.itemsize),
    "split_to_sequence": _split,
    "join_sequence": _join,
}
