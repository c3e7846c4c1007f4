"""What is trained, read from a model's file and the trainer's arguments."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stolon.core.dtypes import F32, F64, I64, Array
from stolon.core.errors import InputError
from stolon.core.ports import Port
from stolon.frontend.model_file import ModelFile, dtype_of
from stolon.passes.losses import LOSSES
from stolon.program.objective import IGNORED, EditedModel, Objective
from stolon.runtime.calls.destinations import position_of
from stolon.runtime.calls.feeds import Feeder
from stolon.storage.pieces import release
from stolon.storage.source import Source
from stolon.train.model import version_1
from stolon.train.model.modes import inline_training_functions
from stolon.train.model.parameters import select
from stolon.train.state import VERSION

ENTROPY = Port("the seed and the step", I64, (2,))
SHARE = "the share of the joined batch"


class Problem:
    def __init__(
        self,
        source: Source,
        loss: str | None,
        output: str | None,
        target: str,
        trainable: str | Sequence[str],
        is_part: bool = False,
        since: int = VERSION,
    ) -> None:
        """`since` is the version of the run's first checkpoints, which settles what its weights are."""
        globs = [trainable] if isinstance(trainable, str) else trainable
        if not isinstance(globs, Sequence) or not globs or not all(isinstance(x, str) for x in globs):
            raise InputError(f"trainable is a list of one or more globs, not {trainable!r}")
        if loss not in (*LOSSES, None):
            raise InputError(f"loss must be one of {', '.join(map(repr, LOSSES))} or None, not {loss!r}")
        self.source, file = source, ModelFile(source)
        declared = file.signature()
        trained = declared.outputs[0 if output is None else position_of(output, declared.outputs)]
        if loss and target in (port.name for port in declared.inputs):
            raise InputError(f"the model has an input {target!r}; give the loss's another name with target=")
        file.open_weights()  # they identify the model too
        original, self.since = file.proto.SerializeToString(), since
        fixed = version_1.weights_of(file.proto.graph, trained.name, globs) if since == 1 else ()
        inline_training_functions(file.proto)
        weights, self.conditional, self.norms = select(file, trained.name, globs, fixed)
        content = file.proto.SerializeToString()
        edited = None if content == original else EditedModel(content, hashlib.sha256(content).hexdigest())
        initializers = {tensor.name: tensor for tensor in file.proto.graph.initializer}
        tensors = [initializers[name] for name in weights]
        names = (name for norm in self.norms for name in (norm.mean, norm.variance))
        self.statistics = {name: tuple(initializers[name].dims) for name in names}  # their shapes
        self.dtypes = {tensor.name: dtype_of(tensor.data_type) for tensor in tensors}
        dtype = F64 if F64 in self.dtypes.values() else F32  # small updates would vanish in a half float
        self.objective = Objective(
            loss,
            trained.name,
            _target_port(target, loss, trained) if loss else None,
            ENTROPY,
            tuple(Port(tensor.name, dtype, tuple(tensor.dims)) for tensor in tensors),
            Port(SHARE, dtype, ()) if is_part else None,
            tuple((norm.x, len(self.statistics[norm.mean])) for norm in self.norms),
            edited,
        )
        self.order = _backward_order(file, list(self.dtypes)) if is_part else []
        sizes = trained.shape
        self._is_per_batch = loss is None and sizes is not None and all(isinstance(n, int) for n in sizes)
        port = self.objective.target
        self.batch = (*declared.inputs, port) if port else declared.inputs
        self.feeder = Feeder(replace(declared, inputs=self.batch, overridable=()))

    def read(self, destinations: Mapping[str, Array]) -> None:
        file = ModelFile(self.source, edited=self.objective.model)
        for tensor in file.proto.graph.initializer:
            if (place := destinations.get(tensor.name)) is not None:
                place[...] = weight = file.array(tensor)
                release(weight)

    def arrays_of(self, batch: Mapping[str, Any]) -> list[Array]:
        """The model's inputs and the target, checked and dense."""
        port = self.objective.target
        if port and isinstance(batch, Mapping) and port.name in batch:
            batch = {**batch, port.name: _as_target(port, batch[port.name])}
        return self.feeder.next_inputs(batch)[0]

    def count(self, batch: Sequence[Array]) -> int:
        """The terms of the loss's mean. For a model's own loss, the batch's rows stand in."""
        if self.objective.loss is None:
            return next((array.shape[0] for array in batch if array.shape), 1)
        target = np.asarray(batch[-1])
        return target.size if self.objective.loss == "mse" else int(np.count_nonzero(target != IGNORED))

    def share(self, batch: Sequence[Array], total: float) -> float:
        """What a term weighs in a joined batch of that count. A loss of a fixed size counts by rows."""
        return (self.count(batch) if self._is_per_batch else 1) / max(total, 1)

    def fingerprint(self) -> str:
        """Of all that the model computes with, but for the values that training changes."""
        file, digest = ModelFile(self.source, edited=self.objective.model), hashlib.sha256()
        proto, graph = file.proto, file.proto.graph
        for part in (*proto.opset_import, *proto.functions, *graph.node, *graph.input, *graph.output):
            digest.update(part.SerializeToString())
        for tensor in graph.initializer:
            description = tensor.name, tensor.data_type, [*tensor.dims], [*tensor.string_data]
            digest.update(repr(description).encode())
            is_fixed = tensor.name not in self.dtypes and tensor.name not in self.statistics
            if is_fixed and not (array := file.array(tensor)).dtype.hasobject:
                digest.update(array.reshape(-1).view(np.uint8).data)
                release(array)
        return digest.hexdigest()


def _backward_order(file: ModelFile, names: Sequence[str]) -> list[str]:
    """A gradient is whole when the backward pass has come back to its weight's first use."""
    nodes = reversed(list(enumerate(file.proto.graph.node)))
    first_uses = {name: index for index, node in nodes for name in node.input}
    return sorted(names, key=lambda name: -first_uses.get(name, 0))


def _target_port(name: str, loss: str, output: Port) -> Port:
    """Its sizes are left free, so that the loss reports a mismatch in its own words."""
    free = None if output.shape is None else (None,) * len(output.shape)
    if loss == "cross_entropy":
        return Port(name, I64, free and free[:-1])
    return Port(name, F64 if output.dtype == F64 else F32, free)


def _as_target(port: Port, given: Any) -> Any:
    """Labels come in every type, and with or without a last axis of 1."""
    try:
        target = np.asarray(given)
    except (ValueError, TypeError, RuntimeError):
        return given  # the feeder says what is wrong with it
    if target.dtype != port.dtype and target.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            converted = target.astype(port.dtype)
        if port.dtype == I64 and not np.array_equal(converted, target):
            raise InputError(f"{port.name!r} must hold the numbers of classes, but has fractions")
        target = converted
    if port.shape is not None and target.ndim == len(port.shape) - 1:
        return target[..., None]
    if port.shape is not None and target.shape[len(port.shape) :] == (1,):
        return target[..., 0]
    return target
