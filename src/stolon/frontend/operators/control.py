"""If, Loop and Scan: inlined where the path is known, and otherwise run body by body."""

from collections.abc import Sequence
from typing import Any

from stolon.core.dims import Dim, product
from stolon.core.dtypes import BOOL, F32, I64, DType
from stolon.frontend.containers import AnyValue, TypeHint, hint_of, host, to_value
from stolon.frontend.registry import Context, operator
from stolon.frontend.subgraph import Subgraph
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import is_known_early, read_condition, read_dims

ENDLESS = 2**63 - 1
MOST_EXAMPLES = 4096  # in the batch of an old Scan, where each is lowered by itself


@operator("If")
def if_(
    context: Context, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph
) -> list[AnyValue]:
    condition = _scalar(condition, BOOL, "the condition")
    branches = then_branch, else_branch
    for branch in branches:
        branch.expect_outputs(context.output_count)
    if condition.array is not None or (is_known_early(condition) and then_branch.may_specialise(condition)):
        return (then_branch if read_condition(condition) else else_branch).inline(())
    likely, unlikely = (branch.try_lowering(()).results for branch in branches)
    expect(len(likely) == len(unlikely), "the branches must have as many outputs as each other")
    bodies, (first, second) = zip(*(branch.detach(()) for branch in branches), strict=True)
    results = [a | b for a, b in zip(likely, unlikely, strict=True)]
    return host(context.builder, "if", [condition, *first, *second], results, bodies=bodies, split=len(first))


@operator("Loop")
def loop(
    context: Context,
    trips: Value | None = None,
    condition: Value | None = None,
    *state: AnyValue,
    body: Subgraph,
) -> list[AnyValue]:
    """As in ONNX Runtime, the body can end the loop even if the node has no condition."""
    builder, carried = context.builder, len(state)
    trips = builder.constant(ENDLESS, I64) if trips is None else _scalar(trips, I64, "the trip count")
    condition = builder.constant(True) if condition is None else _scalar(condition, BOOL, "the condition")
    body.expect_outputs(1 + max(carried, context.output_count))
    expect(len(body.graph.input) >= 2, "the body must take the iteration's number and the condition")
    ranks = tuple(len(info.type.tensor_type.shape.dim) for info in body.graph.input[:2])
    counters = [TypeHint(I64, (1,) * ranks[0]), TypeHint(BOOL, (1,) * ranks[1])]
    initial = [hint_of(item) for item in state]
    trial = body.try_lowering([*counters, *initial])

    certain = trial.keeps_going and condition.array is not None and condition.array
    if certain and trips.array is not None and body.may_unroll(int(trips.array)):
        going, gathered = ops.reshape(condition, (1,) * ranks[1]), []
        for turn in range(int(trips.array)):
            number = ops.full(builder, (1,) * ranks[0], turn, I64)
            more, *results = body.in_turn(turn).inline([number, going, *state])
            state = tuple(results[:carried])
            gathered.append(results[carried:])
            # The trial saw only the first turn's sizes, and its guesses about them were not guarded.
            if not read_condition(_scalar(to_value(builder, more), BOOL, "the body's condition")):
                break
        return [*state, *_stacked(gathered)]

    after, rows = trial.results[1 : 1 + carried], trial.results[1 + carried :]
    steady = [a | b for a, b in zip(initial, after, strict=True)]
    outputs = [*(b | a for a, b in zip(initial, after, strict=True)), *(_column(row, None) for row in rows)]
    captured, attrs = _detached(body, [*counters, *steady], carried, rows)
    if trips.op in ("constant", "sizes"):
        attrs["most_turns"] = read_dims(trips)[0]
    return host(builder, "loop", [trips, condition, *state, *captured], outputs, ranks=ranks, **attrs)


@operator("Scan", since=9)
def scan(
    context: Context,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    expect(0 < num_scan_inputs <= len(inputs), f"cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    carried = len(inputs) - num_scan_inputs
    body.expect_outputs(max(carried, context.output_count))
    sources = [
        ops.flip(ops.move_axis(x, axis, 0), 0) if backwards else ops.move_axis(x, axis, 0)
        for x, axis, backwards in _each(inputs[carried:], scan_input_axes, scan_input_directions)
    ]
    results = _scan(context, body, inputs[:carried], sources)
    columns = (
        ops.move_axis(ops.flip(y, 0) if backwards else y, 0, axis)
        for y, axis, backwards in _each(results[carried:], scan_output_axes, scan_output_directions)
    )
    return [*results[:carried], *columns]


@operator("Scan", since=8)
def scan_batch(
    context: Context,
    lengths: Value | None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    """Everything has a batch axis first, and each example is scanned by itself up to its length."""
    expect(0 < num_scan_inputs <= len(inputs), f"cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    expect(inputs[-1].rank >= 2, f"{inputs[-1]} lacks a batch axis or a sequence axis")
    carried, longest = len(inputs) - num_scan_inputs, inputs[-1].shape[1]
    batch = context.builder.assume.concrete(inputs[-1].shape[0])
    expect(0 < batch <= MOST_EXAMPLES, f"the batch must have from 1 to {MOST_EXAMPLES} examples, not {batch}")
    if lengths is not None:
        lengths = ops.with_shape(lengths, [batch], "each example needs a length")
    examples = []
    for index, length in enumerate([longest] * batch if lengths is None else read_dims(lengths)):
        example = [ops.select(x, 0, index) for x in inputs]
        results = scan(
            context,
            *example[:carried],
            *(ops.narrow(x, 0, 0, length) for x in example[carried:]),
            body=body.in_turn(index),
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        padded = (ops.pad(y, [(0, longest - length), *[(0, 0)] * (y.rank - 1)]) for y in results[carried:])
        examples.append([*results[:carried], *padded])
    return _stacked(examples)


def _scan(
    context: Context, body: Subgraph, state: Sequence[AnyValue], sources: Sequence[Value]
) -> list[Value]:
    """Forwards, along the first axes."""
    carried, length = len(state), sources[0].shape[0]
    for x in sources:
        x.builder.assume.require_equal(x.shape[0], length, "the scanned inputs must be equally long")
    if isinstance(length, int) and body.may_unroll(length):
        gathered = []
        for index in range(length):
            results = body.in_turn(index).inline(
                [*state, *(ops.select(source, 0, index) for source in sources)]
            )
            state = results[:carried]
            gathered.append(results[carried:])
        return [*_tensors(state), *_stacked(gathered)]

    initial, slices = [hint_of(x) for x in state], [TypeHint(x.dtype, x.shape[1:]) for x in sources]
    hints = body.try_lowering([*initial, *slices]).results
    steady, rows = [a | b for a, b in zip(initial, hints, strict=False)], hints[carried:]
    captured, attrs = _detached(body, [*steady, *slices], carried, rows)
    attrs["scanned"] = len(sources)
    outputs = [*steady, *(_column(row, length) for row in rows)]
    return _tensors(host(context.builder, "scan", [*state, *sources, *captured], outputs, **attrs))


def _each(values: Sequence[Value], *settings: Sequence[int]) -> list[tuple[Value, int, int]]:
    """Each value with its axis and its direction."""
    expect(all(len(x) in (0, len(values)) for x in settings), f"needs {len(values)} axes and directions")
    axes, directions = (setting or [0] * len(values) for setting in settings)
    return list(zip(values, axes, directions, strict=True))


def _scalar(x: Value, dtype: DType, what: str) -> Value:
    expect(x.dtype == dtype, f"{what} must be {dtype}, not {x}")
    x.builder.assume.require_equal(product(x.shape), 1, f"{what} must have one element")
    return ops.reshape(x, ())


def _tensors(items: Sequence[AnyValue]) -> list[Value]:
    tensors = [item for item in items if isinstance(item, Value)]
    expect(len(tensors) == len(items), "only tensors can be scanned")
    return tensors


def _stacked(gathered: Sequence[Sequence[AnyValue]]) -> list[Value]:
    return [ops.stack(_tensors(column), 0) for column in zip(*gathered, strict=True)]


def _column(row: TypeHint, length: Dim | None) -> TypeHint:
    return TypeHint(row.dtype, None if row.shape is None else (length, *row.shape))


def _detached(
    body: Subgraph, parameters: Sequence[TypeHint], carried: int, rows: Sequence[TypeHint]
) -> tuple[list[AnyValue], dict[str, Any]]:
    """What a body captures, and the attributes that a loop and a scan share."""
    key, captured = body.in_turn(0).detach(parameters)
    empty = tuple(map(_empty_row, rows))
    return captured, {"bodies": (key,), "carried": carried, "rows": empty, "counted": body.is_counted}


def _empty_row(row: TypeHint) -> tuple[DType, tuple[Dim, ...]]:
    """With no iteration to show it, a size that depends on data is 0."""
    return F32 if row.dtype is None else row.dtype, tuple(0 if x is None else x for x in row.shape or ())
