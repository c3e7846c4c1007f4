"""What is trained, read from a model's file and the trainer's arguments."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stolon.core.dtypes import F32, F64, I64, Array, is_float
from stolon.core.errors import InputError
from stolon.core.memo import cached_property
from stolon.core.ports import Port
from stolon.frontend.model_file import ModelFile, dtype_of
from stolon.program.decoding import LOGITS, paired_caches
from stolon.program.objective import EditedModel, Loss, Objective
from stolon.runtime.calls.destinations import position_of
from stolon.runtime.calls.feeds import Feeder
from stolon.storage.pieces import release
from stolon.storage.source import Source
from stolon.train.checks import check_globs
from stolon.train.losses.named import LOSSES, BuiltinLoss
from stolon.train.model import version_1
from stolon.train.model.adapters import LoRA, add_adapters
from stolon.train.model.inventory import Inventory
from stolon.train.model.modes import inline_training_functions, switch_to_inference
from stolon.train.model.parameters import select
from stolon.train.model.products import compute_in_floats
from stolon.train.state import VERSION

ENTROPY = Port("the seed and the step", I64, (2,))
SHARE = "the share of the joined batch"

Batch = Mapping[str, Any]
LossFunction = Callable[[Mapping[str, Any], Batch], Any]


class TrainingTask(NamedTuple):
    """The trainer's arguments that say what to train, and towards what."""

    loss: str | BuiltinLoss | LossFunction | None
    output: str | None = None
    target: str = "target"
    trainable: str | Sequence[str] | None = None
    lora: LoRA | None = None
    seed: int = 0
    is_part: bool = False  # whether each batch is one rank's part of a larger one


class Problem:
    def __init__(self, source: Source, task: TrainingTask, since: int = VERSION) -> None:
        """`since` is the version of the run's first checkpoints, which settles what its weights are."""
        self.source, self.since, self.target, self.lora = source, since, task.target, task.lora
        if not isinstance(task.lora, LoRA | None):
            raise InputError(f"lora must be a stolon.LoRA, not {task.lora!r}")
        default = () if task.lora else ("*",)
        globs = default if task.trainable is None else check_globs("trainable", task.trainable)
        self.loss, file = _checked(task.loss), ModelFile(source)
        self.signature = declared = file.signature()
        self.outputs = _trained_outputs(declared.inputs, declared.outputs, task.output, callable(self.loss))
        if isinstance(self.loss, BuiltinLoss) and task.target in (port.name for port in declared.inputs):
            raise InputError(
                f"the model has an input {task.target!r}; give the loss's another name with target="
            )
        file.open_weights()  # they identify the model too
        self._original, outputs = _digest(file.proto.SerializeToString()), [x.name for x in self.outputs]
        fixed = version_1.weights_of(file.proto.graph, outputs[0], globs) if since == 1 else ()
        inline_training_functions(file.proto)
        self.adapters = add_adapters(file, task.lora, task.seed) if task.lora else []
        added = {name for adapter in self.adapters for name in (adapter.down, adapter.up)}
        self.names, self.conditional, self.norms = select(file, outputs, globs, fixed, added)
        self.model = self._training_model = self._edited(file)  # the first is for export
        initializers = {tensor.name: tensor for tensor in file.proto.graph.initializer}
        tensors = [initializers[name] for name in self.names]
        names = (name for norm in self.norms for name in (norm.mean, norm.variance))
        self.statistics = {name: tuple(initializers[name].dims) for name in names}  # their shapes
        self.dtypes = {tensor.name: dtype_of(tensor.data_type) for tensor in tensors}
        self.dtype = F64 if F64 in self.dtypes.values() else F32  # small updates would vanish in a half float
        self.parameters = tuple(Port(tensor.name, self.dtype, tuple(tensor.dims)) for tensor in tensors)
        self._share = Port(SHARE, self.dtype, ()) if task.is_part else None
        self.backward_order = _backward_order(file, list(self.names))
        if task.lora and compute_in_floats(Inventory(file)):
            self._training_model = self._edited(file)

    @cached_property
    def inference_model(self) -> EditedModel | None:
        file = ModelFile(self.source, edited=self.model)
        return self._edited(file) if switch_to_inference(file.proto) else self.model

    def objective(
        self,
        loss: Loss | None,
        outputs: tuple[str, ...],
        feeds: tuple[Port, ...],
        targets: tuple[Port, ...] = (),
    ) -> Objective:
        normalised = tuple((norm.x, len(self.statistics[norm.mean])) for norm in self.norms)
        details = self.parameters, self._share, normalised, self._training_model
        return Objective(loss, outputs, feeds, targets, ENTROPY, *details)

    def feeder(self, ports: tuple[Port, ...]) -> Feeder:
        return Feeder(replace(self.signature, inputs=ports, overridable=()))

    def _edited(self, file: ModelFile) -> EditedModel | None:
        digest = _digest(content := file.proto.SerializeToString())
        return None if digest == self._original else EditedModel(content, digest)

    def read(self, destinations: Mapping[str, Array]) -> None:
        file = ModelFile(self.source, edited=self.model)
        for tensor in file.proto.graph.initializer:
            if (place := destinations.get(tensor.name)) is not None:
                place[...] = weight = file.array(tensor)
                release(weight)

    def fingerprint(self) -> str:
        """Of all that the model computes with, but for the values that training changes."""
        file, digest = ModelFile(self.source, edited=self.model), hashlib.sha256()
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


def _checked(loss: Any) -> BuiltinLoss | LossFunction | None:
    if isinstance(loss, str) and loss in LOSSES:
        return LOSSES[loss]
    if loss is None or isinstance(loss, BuiltinLoss) or (callable(loss) and not isinstance(loss, type)):
        return loss
    raise InputError(
        f"loss must be one of {', '.join(map(repr, LOSSES))} or None, a stolon.CrossEntropy(), "
        f"or a function of the outputs and the batch, not {loss!r}"
    )


def _trained_outputs(
    inputs: Sequence[Port], outputs: Sequence[Port], name: str | None, is_function: bool
) -> list[Port]:
    """Those whose weights are trained. A function may read any, though a cache is of no use to it."""
    if name is not None:
        return [outputs[position_of(name, outputs)]]
    if any(paired_caches(inputs, outputs).values()) and LOGITS in (port.name for port in outputs):
        return [outputs[position_of(LOGITS, outputs)]]
    return [port for port in outputs if is_function and is_float(port.dtype)] or [outputs[0]]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _backward_order(file: ModelFile, names: Sequence[str]) -> list[str]:
    """A gradient is whole when the backward pass has come back to its weight's first use."""
    nodes = reversed(list(enumerate(file.proto.graph.node)))
    first_uses = {name: index for index, node in nodes for name in node.input}
    return sorted(names, key=lambda name: -first_uses.get(name, 0))
