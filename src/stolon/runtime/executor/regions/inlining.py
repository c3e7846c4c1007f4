"""Turns steps into instructions, with the bodies of branches and loops inlined.

A body is a program with variants. Each that is loaded is inlined, and one whose guard fails jumps to the
next. That has nothing to undo, since results are handed on only at a body's end. After the last, the table
halts.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from stolon.backends.cpu.instructions import Assign, Halt, Instruction, Jump, Label, Load, Store, loop
from stolon.core.dims import Dim, Expr, Shape, product, symbol, symbols_in
from stolon.core.dtypes import BOOL, BOX, I32, I64, is_native
from stolon.core.guards import Guard
from stolon.ir.origin import Origin
from stolon.program.program import CPU, HostCall, Program, Segment, Step
from stolon.runtime.executor.regions import sequences
from stolon.runtime.executor.regions.scope import Namespace, NotNative, Placed, Scope, copy


def can_inline(step: Step, program: Program) -> bool:
    """As far as the step itself tells."""
    if not isinstance(step, HostCall):
        return isinstance(step, Segment) and step.device == CPU
    dtypes = [program.slots[slot].dtype for slot in (*step.reads, *step.creates)]
    if step.op == "bind":
        return dtypes[0] in (I64, I32, BOOL)
    is_plain = not step.attrs.get("counted") and all(dtype == BOX or is_native(dtype) for dtype in dtypes)
    return is_plain and step.op in _RULES


def inline(scope: Scope, steps: Iterable[Step]) -> None:
    for step in steps:
        if not can_inline(step, scope.linked.program):
            raise NotNative
        if isinstance(step, Segment):
            scope.add_segment(step)
        elif isinstance(step, HostCall):
            if step.bodies or step.op == "sequence_insert":
                scope.hand_on(set(step.reads))
            results = _RULES[step.op](scope, step, *map(scope.placed, step.operands))
            for index, (slot, result) in enumerate(zip(step.creates, results, strict=False)):
                scope.define(slot, f"{step.label}/{index}", result)
            scope.check(step.guards)


class _Call(NamedTuple):
    """Of one variant of a body."""

    scope: Scope
    results: list[Placed]


def _calls(scope: Scope, body: str, arguments: Sequence[Placed]) -> list[_Call]:
    calls, extendable = [], [x.address for x in arguments if x.dtype == BOX]
    if len(set(extendable)) < len(extendable):
        raise NotNative
    for variant in scope.linked.variants_of(body):
        if (outputs := variant.program.outputs) is not None:
            with suppress(NotNative):
                inner = Scope(scope.names, variant, arguments)
                inner.check(variant.program.guards)
                inline(inner, variant.program.steps)
                inner.hand_on(output.slot for output in outputs)
                calls.append(_Call(inner, [*map(inner.placed, outputs)]))
    return calls


def _first_that_holds(calls: Iterable[_Call]) -> list[Instruction]:
    done = Label()
    return [*(x for scope, _ in calls for x in (*scope.code, Jump(done), scope.failed)), Halt(), done]


def _bind(scope: Scope, step: HostCall, tensor: Placed) -> list[Placed]:
    if not isinstance(count := product(tensor.shape), int):
        raise NotNative
    for index in range(count):
        register = scope.symbols[f"{step.label}[{index}]"] = scope.names.register(signed=True)
        element = tensor.at(tensor.address, index * tensor.dtype.itemsize).address
        scope.code.append(Load(str(register), element, tensor.dtype))
    return []


def _branch(scope: Scope, step: HostCall, condition: Placed, *captured: Placed) -> list[Placed]:
    names, split, outer = scope.names, step.attrs["split"], len(scope.names.registers)
    ranks = {x.left: x.right for x in step.guards if x.relation == "=="}
    kinds = [
        (scope.linked.program.slots[slot].dtype, ranks.get(symbol(f"{step.label}/{index}.rank")))
        for index, slot in enumerate(step.creates)
    ]
    kinds = [(dtype, 2 if dtype == BOX else rank) for dtype, rank in kinds]
    taken, skipped = (
        [x for x in _calls(scope, body, arguments) if [y.kind for y in x.results[: len(kinds)]] == kinds]
        for body, arguments in zip(step.bodies, (captured[:split], captured[split:]), strict=True)
    )
    if not (calls := taken + skipped):
        raise NotNative
    results = []
    for index in range(len(kinds)):
        shape, own = _joint_shape(names, [x.results[index].shape for x in calls], outer)
        results.append(result := _home_for(names, calls[0].results[index], shape))
        for inner, given in calls:
            inner.code += *_resize(shape, own, given[index].shape), *_move(result, given[index], step.origin)
    otherwise, done, is_true = Label(), Label(), names.counter()
    scope.code += Load(str(is_true), condition.address, BOOL), Jump(otherwise, Guard(is_true, "!=", 0))
    scope.code += *_first_that_holds(taken), Jump(done), otherwise, *_first_that_holds(skipped), done
    return results


def _loop(scope: Scope, step: HostCall, trips: Placed, condition: Placed, *operands: Placed) -> list[Placed]:
    names = scope.names
    most, going = names.counter(signed=True), names.counter()
    turn = names.register() if step.attrs["rows"] else names.counter()
    number, truth = (names.empty(I64, (1,) * rank) for rank in step.attrs["ranks"])
    state, calls = _settle(scope, step, [number, truth._replace(dtype=BOOL)], operands)
    calls = [x for x in calls if x.results[0].dtype == BOOL and set(x.results[0].shape) <= {1}]
    for inner, results in calls:
        inner.code.append(Load(str(going), results.pop(0).address, BOOL))
    scope.code += Load(str(most), trips.address, I64), Load(str(going), condition.address, BOOL)
    start: list[Instruction] = [Store(number.address, turn), Store(truth.address, 1)]
    conditions = Guard(most, ">", turn), Guard(going, "!=", 0)
    columns = _repeat(scope, step, _Turns(turn, turn + 1, conditions, start), state, calls)
    return [*state.values, *(x._replace(shape=(turn, *x.shape[1:])) for x in columns)]


def _scan(scope: Scope, step: HostCall, *operands: Placed) -> list[Placed]:
    carried, turn = step.attrs["carried"], scope.names.counter()
    end, length = carried + step.attrs["scanned"], operands[carried].shape[0]
    rows = [_row(source, turn) for source in operands[carried:end]]
    state, calls = _settle(scope, step, [], [*operands[:carried], *rows, *operands[end:]])
    turns = _Turns(turn, length, [Guard(length, ">", turn)], [])
    return [*state.values, *_repeat(scope, step, turns, state, calls)]


class _State(NamedTuple):
    """What a loop carries."""

    initial: Sequence[Placed]
    values: list[Placed]
    varying: list[set[int]]  # for each, the axes whose sizes are registers of its own
    outer: int  # how many registers were there before the loop's


class _Turns(NamedTuple):
    turn: Expr
    rows: Dim  # for which a scan output must have room
    conditions: Sequence[Guard]
    start: list[Instruction]  # of each


_RULES: dict[str, Callable[..., list[Placed]]] = {
    "bind": _bind,
    "if": _branch,
    "loop": _loop,
    "scan": _scan,
    "sequence": sequences.construct,
    "sequence_insert": sequences.append,
    "sequence_length": sequences.length,
    "sequence_at": sequences.item_at,
    "join_sequence": sequences.join,
}


def _settle(
    scope: Scope, step: HostCall, counters: Sequence[Placed], operands: Sequence[Placed]
) -> tuple[_State, list[_Call]]:
    """Inlines the body as if no carried size changed, and then again with a register for each that does."""
    names, initial = scope.names, operands[: step.attrs["carried"]]
    state, first = _State(initial, [], [set() for _ in initial], len(names.registers)), int(bool(counters))
    while True:
        state.values[:] = [
            _home_for(names, x, tuple(names.register() if i in axes else n for i, n in enumerate(x.shape)))
            for x, axes in zip(initial, state.varying, strict=True)
        ]
        calls = _calls(scope, step.bodies[0], [*counters, *state.values, *operands[len(initial) :]])
        calls = [x for x in calls if all(a.kind == b.kind for a, b in zip(initial, x.results[first:]))]  # noqa: B905
        known = sum(map(len, state.varying))
        for call in calls:
            for before, after, axes in zip(state.values, call.results[first:], state.varying, strict=False):
                axes.update(axis for axis, size in enumerate(before.shape) if size != after.shape[axis])
        if known == sum(map(len, state.varying)):
            return state, calls


def _repeat(scope: Scope, step: HostCall, turns: _Turns, state: _State, calls: list[_Call]) -> list[Placed]:
    """Each call's results are the next state and then rows. Gives the scan outputs that those make up."""
    if not calls or len({tuple(x.kind for x in call.results) for call in calls}) > 1:
        raise NotNative
    names, origin, columns, needs_a_turn = scope.names, step.origin, [], False
    scope.code += _hand_on(names, state, state.initial, origin)
    for index, (dtype, declared) in enumerate(step.attrs["rows"], len(state.values)):
        kind, shapes = calls[0].results[index].kind, [call.results[index].shape for call in calls]
        # With no turn, a scan output has the shape that was declared.
        empty = [tuple(map(scope.size, declared))] if kind == (dtype, len(declared)) else []
        shape, own = _joint_shape(names, shapes + empty, state.outer)
        columns.append(column := names.empty(kind[0], (turns.rows, *shape)))
        nothing, needs_a_turn = column._replace(shape=(0,)), needs_a_turn or not empty
        scope.code += _resize(shape, own, empty[0]) if empty else ()
        scope.code.append(copy(nothing, nothing, origin))  # so that it lives from before the loop
        for inner, results in calls:
            if own:
                inner.code.append(Jump(later := Label(), unless=Guard(turns.turn, "==", 0)))
                inner.code += *_resize(shape, own, results[index].shape), later
            for axis in own:
                inner.code.append(Jump(inner.failed, Guard(shape[axis], "==", results[index].shape[axis])))
            inner.code += _move(_row(column, turns.turn), results[index], origin)
    for inner, results in calls:
        inner.code += _hand_on(names, state, results[: len(state.values)], origin)
    scope.code += loop(str(turns.turn), turns.conditions, [*turns.start, *_first_that_holds(calls)])
    if needs_a_turn:
        scope.require(Guard(turns.turn, ">", 0))
    return columns


def _hand_on(names: Namespace, state: _State, sources: Sequence[Placed], origin: Origin) -> list[Instruction]:
    """All at once, since one carried value may take another's contents or sizes."""
    before: list[Instruction] = []
    after: list[Instruction] = []
    carried = {x.address.slot for x in state.values}
    for value, own, given in zip(state.values, state.varying, sources, strict=True):
        source, sizes = given, tuple(names.counter() if i in own else n for i, n in enumerate(given.shape))
        before += (Assign(str(sizes[axis]), given.shape[axis]) for axis in sorted(own))
        after += _resize(value.shape, own, sizes)
        if given.address.slot in carried - {value.address.slot}:
            before += _move(source := _home_for(names, given, given.shape), given, origin)
        after += _move(value, source, origin)
    return before + after


def _home_for(names: Namespace, value: Placed, shape: Shape) -> Placed:
    """A sequence stays where it is."""
    return value._replace(shape=shape) if value.dtype == BOX else names.empty(value.dtype, shape)


def _move(destination: Placed, source: Placed, origin: Origin) -> list[Instruction]:
    if destination.address == source.address:
        return []
    if source.dtype == BOX:
        raise NotNative
    return [copy(destination, source, origin)]


def _joint_shape(names: Namespace, shapes: Sequence[Shape], outer: int) -> tuple[Shape, set[int]]:
    """With a new register on the axes where they differ, or depend on any but the first `outer` registers."""
    inner = set(names.registers[outer:])
    by_axis = list(zip(*shapes, strict=True))
    own = {axis for axis, sizes in enumerate(by_axis) if len(set(sizes)) > 1 or symbols_in(*sizes) & inner}
    return tuple(names.register() if axis in own else sizes[0] for axis, sizes in enumerate(by_axis)), own


def _resize(shape: Shape, own: set[int], sizes: Shape) -> list[Instruction]:
    return [Assign(str(shape[axis]), sizes[axis]) for axis in sorted(own)]


def _row(rows: Placed, number: Dim) -> Placed:
    row = rows._replace(shape=rows.shape[1:])
    return row.at(rows.address, number * row.nbytes)
