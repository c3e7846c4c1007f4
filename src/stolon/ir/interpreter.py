"""Runs a graph in NumPy, one primitive at a time. It is the oracle for every pass and kernel."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stolon.core.dims import Expr, evaluate
from stolon.core.dtypes import Array
from stolon.core.errors import InputError, MemoryLimitError, ModelError
from stolon.core.guards import Bindings, GuardFailed, check, observe_type, observe_values
from stolon.ir.graph import Graph, Origin, Value
from stolon.ir.primitive import Primitive
from stolon.ir.primitives.control import Call
from stolon.ir.window import Window

_TOO_LARGE = ("iterator is too large", "array is too big")  # NumPy's words for sizes beyond 64 bits


def interpret(graph: Graph, inputs: Sequence[Array], call: Call | None = None) -> list[Array]:
    """The graph's outputs. Raises `GuardFailed` if it was built for other inputs.

    `call` runs the bodies of its branches and loops.
    """
    bindings: Bindings = {}
    for index, array in enumerate(inputs):
        observe_type(bindings, f"in{index}", array)
    check(graph.guards[""], bindings)
    arrays: dict[Value, Array] = dict(zip(graph.inputs, inputs, strict=False))
    for node in graph.nodes:
        operands = [arrays[value] for value in node.inputs]
        results = run_primitive(node.primitive, operands, node.attrs, node.origin, node.label, bindings, call)
        if node.label is not None:
            check(graph.guards[node.label], bindings)
        for value, result in zip(node.outputs, results, strict=False):
            shape = tuple(evaluate(size, bindings) for size in value.shape)
            assert (result.dtype, result.shape) == (value.dtype, shape), f"{node.op} broke its type rule"
            arrays[value] = result
    if graph.outputs is None:
        raise GuardFailed(bindings)
    return [arrays[value] for value in graph.outputs]


def run_primitive(
    primitive: Primitive,
    operands: Sequence[Array],
    attrs: Mapping[str, Any],
    origin: Origin,
    label: str | None,
    bindings: Bindings,
    call: Call | None = None,
) -> list[Array]:
    """Run one node, and add what it reveals to `bindings`."""
    resolved = {name: _resolved(attr, bindings) for name, attr in attrs.items()}
    try:
        results = primitive.run(operands, resolved | {"call": call} if "bodies" in attrs else resolved)
    except (MemoryError, OverflowError) as error:
        raise MemoryLimitError(f"{origin} needs more memory than there is: {error}") from error
    except (IndexError, ValueError) as error:
        if str(error).startswith(_TOO_LARGE):
            raise MemoryLimitError(f"{origin} needs more memory than there is: {error}") from error
        raise InputError(f"{origin}: {error}") from error
    except TypeError as error:
        raise ModelError(f"{origin} does not take inputs of these types: {error}") from error
    if label is not None:
        if primitive.name == "bind":
            observe_values(bindings, label, operands[0])
        for index, result in enumerate(results):
            observe_type(bindings, f"{label}/{index}", result)
    return results


def _resolved(attribute: Any, bindings: Bindings) -> Any:
    if isinstance(attribute, tuple):
        parts: Iterable[Any] = (_resolved(part, bindings) for part in attribute)
        return Window(*parts) if isinstance(attribute, Window) else tuple(parts)
    return evaluate(attribute, bindings) if isinstance(attribute, Expr) else attribute
