"""The objective of a loss that is a function, from the types of a batch and of the model's outputs."""

from collections.abc import Callable
from functools import partial

import numpy as np

from stolon.core.dims import symbol
from stolon.core.dtypes import DType
from stolon.core.errors import InputError, ModelError
from stolon.core.ports import Port
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile
from stolon.ir.primitive import Mismatch, Type
from stolon.program.objective import Objective
from stolon.train.checks import as_array
from stolon.train.losses.calls import computed_type
from stolon.train.losses.tracing import trace
from stolon.train.problem import Batch, Problem


def traced_objective(problem: Problem, feeds: tuple[Port, ...], batch: Batch) -> Objective:
    assert callable(problem.loss)
    ports, batch = {x.name: x for x in feeds}, {name: x for name, x in batch.items() if x is not None}
    problem.feeder(feeds).check({name: x for name, x in batch.items() if name in ports})

    def type_of(name: str) -> Type:
        port = ports.get(name)
        return _symbolic(port if port and port.shape is not None else port_of(batch, name, problem.dtype))

    arrays = {name: partial(type_of, name) for name in batch}
    loss = trace(problem.loss, _output_types(problem, feeds, batch), arrays, problem.dtype, list(ports))
    if set(trained := [port.name for port in problem.outputs]).isdisjoint(loss.outputs):
        raise InputError(f"the loss reads {list(loss.outputs)}, but the weights behind {trained} are trained")
    targets = tuple(port_of(batch, name, problem.dtype) for name in loss.batch[len(feeds) :])
    return problem.objective(loss, loss.outputs, feeds, targets)


def port_of(batch: Batch, name: str, real: DType) -> Port:
    """A later axis of size 1 is one that the loss may squeeze."""
    array = as_array(name, batch[name])
    try:
        dtype = computed_type(array.dtype, real)
    except Mismatch as error:
        raise InputError(f"the batch's {name!r}: {error}") from error
    return Port(name, dtype, tuple(1 if i and n == 1 else None for i, n in enumerate(array.shape)))


def _output_types(problem: Problem, feeds: tuple[Port, ...], batch: Batch) -> dict[str, Callable[[], Type]]:
    """As lowering finds them, since exporters often declare a size as free that is not."""
    ports = [port for port in problem.signature.outputs if not port.is_boxed]
    objective = problem.objective(None, tuple(port.name for port in ports), feeds)
    ranks = {f"in{i}.rank": np.ndim(batch.get(x.name, 0)) for i, x in enumerate(feeds) if x.shape is None}
    file = ModelFile(problem.source, edited=objective.model)
    found = lower(file, feeds, ranks, objective=objective).outputs
    types = [Type(x.dtype, x.shape) for x in found or ()]

    def type_of(position: int) -> Type:
        if not types and ports[position].shape is None:
            raise ModelError(f"a loss function needs the rank of {ports[position].name!r}: declare its shape")
        return types[position] if types else _symbolic(ports[position])

    return {port.name: partial(type_of, position) for position, port in enumerate(ports)}


def _symbolic(port: Port) -> Type:
    sizes = enumerate(port.shape or ())
    return Type(port.dtype, tuple(n if isinstance(n, int) else symbol(f"{port.name}.{i}") for i, n in sizes))
