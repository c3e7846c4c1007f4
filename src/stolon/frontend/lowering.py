"""Builds the IR of a model's graph, or of a body that its control flow names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stolon.core.dims import Dim, Expr, symbol
from stolon.core.dtypes import ABSENT, BOX
from stolon.core.guards import dtype_code
from stolon.core.ports import Port
from stolon.frontend.containers import AnyValue, Boxed, TypeHint, from_value, to_value
from stolon.frontend.fallback import check_operators
from stolon.frontend.model_file import ModelFile
from stolon.frontend.nodes import opsets_of
from stolon.frontend.operators.normalization import batch_moments
from stolon.frontend.subgraph import Frame, LoweringState
from stolon.frontend.walker import Walker
from stolon.ir import ops
from stolon.ir.assumptions import Assumptions, Undecided
from stolon.ir.counters import COUNTER
from stolon.ir.graph import Builder, Graph, Value
from stolon.ir.origin import Origin
from stolon.program.objective import Objective


def lower(
    model: ModelFile,
    inputs: Sequence[Port],
    bindings: Mapping[str, int] | None = None,
    state: LoweringState | None = None,
    objective: Objective | None = None,
) -> Graph:
    """The model's IR when it is fed `inputs`. `bindings` come from a run that no earlier variant served.

    With an `objective` the graph has its inputs as well, and gives its outputs and any moments.
    """
    state = state or LoweringState()
    state.fallback_ops |= check_operators(model.proto)
    assume = Assumptions(bindings)
    used: dict[str, Dim] = {}
    graph = _lower_main(Walker(model, assume, state), inputs, used, objective)
    # Sizes that proved equal on the way are one symbol from the start the second time round.
    aliases = {name: dim for name, dim in assume.aliases.items() if name not in used}
    if not aliases:
        return graph
    return _lower_main(Walker(model, Assumptions(bindings), state), inputs, aliases, objective)


def lower_body(model: ModelFile, key: str, bindings: Mapping[str, int], state: LoweringState) -> Graph:
    """`state` is that of the graph that names the body."""
    closure, walker = state.closures[key], Walker(model, Assumptions(bindings), state)
    walker.builder.enter(Origin(closure.graph.name, "graph"), "")
    try:
        results = closure.walk(walker, _declare_hinted(walker.builder, closure.inputs), "")
    except Undecided:
        return walker.builder.finish(None)
    return _finish(walker.builder, results)


def _lower_main(
    walker: Walker, inputs: Sequence[Port], aliases: dict[str, Dim], objective: Objective | None
) -> Graph:
    graph, builder = walker.model.proto.graph, walker.builder
    frame = walker.enter(graph, Frame(opsets_of(walker.model.proto)))
    named: dict[str, Dim] = {}
    hinted = walker.model.hinted_inputs()
    try:
        for index, port in enumerate(inputs):
            likely = _likely(builder.assume, hinted[port.name], f"in{index}") if port.name in hinted else port
            frame.names[port.name] = declare(builder, likely, f"in{index}", named, aliases)
        for index, port in enumerate(objective.inputs[len(inputs) :] if objective else (), len(inputs)):
            given = declare(builder, port, f"in{index}", named, aliases)
            if objective and port == objective.entropy:
                frame.names[COUNTER.name] = given
            elif objective and index >= len(objective.inputs) - len(objective.parameters):
                initializer = frame.names[port.name]
                assert isinstance(given, Value)
                assert isinstance(initializer, Value)
                frame.names[port.name] = ops.cast(given, initializer.dtype)
        outputs = list(objective.outputs) if objective else [output.name for output in graph.output]
        if not hinted:
            builder.assume.guesses = 0  # a model must at least make sense with the sizes that it declares
        results = walker.nodes(graph.node, outputs, frame, "")
        if objective and objective.normalised:
            builder.enter(Origin("moments", "BatchNormalization"), "moments")
            dtype = objective.parameters[0].dtype
            parts = [
                batch_moments(to_value(builder, frame.names[x]), n, dtype) for x, n in objective.normalised
            ]
            results.append(ops.concat(parts, 1))
    except Undecided:
        return builder.finish(None)
    return _finish(builder, results)


def _finish(builder: Builder, results: Sequence[AnyValue]) -> Graph:
    builder.enter(Origin("outputs", "SequenceConstruct"), "outputs")
    return builder.finish([to_value(builder, result) for result in results])


def _likely(assume: Assumptions, hint: Port, place: str) -> Port:
    """As much of a hinted shape as the bindings leave standing, under guards."""
    if hint.shape is None or not assume.equal(symbol(f"{place}.rank"), len(hint.shape), likely=True):
        return replace(hint, shape=None)
    sizes = list(hint.shape)
    for axis, size in enumerate(sizes):
        if isinstance(size, int) and not assume.equal(symbol(f"{place}.{axis}"), size, likely=True):
            sizes[axis] = None
    return replace(hint, shape=tuple(sizes))


def declare(
    builder: Builder, port: Port, place: str, named: dict[str, Dim], aliases: dict[str, Dim]
) -> AnyValue:
    """Adds to `named` the sizes by their declared names, and to `aliases` those that equal another."""
    assume = builder.assume
    if "optional" in port.containers[:1] and assume.equal(symbol(f"{place}.dtype"), dtype_code(ABSENT)):
        builder.input(ABSENT, ())
        return None
    if port.is_boxed:
        element = TypeHint(port.dtype, None if port.shape is None else (None,) * len(port.shape))
        return Boxed(builder.input(BOX, ()), element)
    declared = (None,) * assume.concrete(symbol(f"{place}.rank")) if port.shape is None else port.shape
    shape: list[Dim] = []
    for axis, size in enumerate(declared):
        name = f"{place}.{axis}"
        own = symbol(name)
        is_named = isinstance(size, str) and size != "?"  # which Paddle writes for any free size
        twin = aliases.get(name, named.setdefault(str(size), own) if is_named else own)
        twin = aliases.get(str(twin), twin)  # the twin may itself have given way to an earlier size
        if isinstance(size, int):
            shape.append(size)
        elif assume.equal(own, twin, likely=True) and twin != own:  # a name is only a hint
            shape.append(twin)
            aliases[name] = twin
        else:
            shape.append(own)
    return builder.input(port.dtype, tuple(shape))


def _declare_hinted(builder: Builder, hints: Sequence[TypeHint]) -> list[AnyValue]:
    """A body's inputs. The hints' symbols are the caller's, and only tell which sizes are equal."""
    twins: dict[Dim, Dim] = {}
    inputs = []
    for index, hint in enumerate(hints):
        sizes = [twins.get(size) if isinstance(size, Expr) else size for size in hint.shape or ()]
        value = builder.input(
            *builder.observed_type(f"in{index}", hint.dtype, None if hint.shape is None else sizes)
        )
        for outer, inner in zip(hint.shape or (), value.shape, strict=False):
            if isinstance(outer, Expr):
                twins.setdefault(outer, inner)
        inputs.append(from_value(value, hint))
    return inputs
