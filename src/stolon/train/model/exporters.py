"""Which parameter of the source model a read of a stored tensor stands for.

Exporters blur that in two ways. They store equal tensors once, such as the ones of all fresh norms. And they
fold a Transpose into a copy of its operand, so that a tied weight is stored twice.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx
from onnx.numpy_helper import from_array

from stolon.core.dtypes import Array
from stolon.storage.pieces import pieces, release
from stolon.train.model.buffers import LAYERS, RECURRENT, Usage
from stolon.train.model.inventory import Inventory, Read, StoredTensor, add_initializer, remove

# The metadata of PyTorch's newer exporter.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL = "pkg.torch.onnx.fx_node"
_SCOPES = "pkg.torch.onnx.name_scopes"

_REPEATING_CALL = re.compile(r"(embedding|expand|repeat)(_\d+)?")
_GENERATED_NAME = re.compile(r"(\w+::\w+_|val_)?\d+")


class Owner(NamedTuple):
    """Reads that have one owner, and equal or transposed values, are one weight."""

    name: str
    use: tuple[str, int] | None = None  # tells apart the parameters whose own names are lost
    is_parameter: bool | None = None  # None if the exporter does not say


class Provenance:
    def __init__(self, inventory: Inventory, usage: Usage) -> None:
        self._inventory, self._usage, graph = inventory, usage, inventory.graph
        self._is_pytorchs = inventory.model.producer_name == "pytorch"
        state = re.findall(r"(?m)^(\w+): (\w+) target='(.*?)'", _metadata(graph).get(_SIGNATURE, ""))
        self._placeholders = {placeholder: name for placeholder, _, name in state}
        self._is_parameter = {name: kind == "PARAMETER" for _, kind, name in state}
        self._sources = {name: [name] for name in self._is_parameter}  # the state that a tensor was made of
        self._repeated: list[str] = []
        for item in (*graph.value_info, *graph.input, *graph.initializer):
            notes = _metadata(item)
            if _KIND in notes:
                self._is_parameter[item.name] = notes[_KIND] == "PARAMETER"
                self._sources[item.name] = [item.name]
            elif state and _FOLDED_FROM in notes:
                origins = _quoted(notes[_FOLDED_FROM])
                self._sources[item.name] = sources = [x for x in origins if x in self._is_parameter]
                is_repeated = any(map(_REPEATING_CALL.fullmatch, (item.name, *origins)))
                if is_repeated and any(self._is_parameter[x] for x in sources):
                    self._repeated.append(item.name)

        read = [tensor for tensor in inventory.tensors.values() if tensor.reads]
        self.twins = _twins(read if self._is_pytorchs else ())
        held = [tensor for tensor in read if tensor.constant is None]
        self._has_aliases = self._is_pytorchs and any(x.name != t.name for t in held for x in t.reads)
        self._has_cloned_layers = any(len(self._given_names(x)) > 1 for x in held if not x.is_filled)

    def owner(self, tensor: StoredTensor, read: Read) -> Owner:
        if tensor.name in self._sources:
            return self._declared_owner(tensor, read)
        is_named = not _GENERATED_NAME.fullmatch(read.name)
        if self._is_pytorchs and _is_fresh_gain(tensor, read):
            return Owner(read.name, None, True)
        if tensor.is_filled:
            # The older exporter keeps a merged parameter's name as an Identity, unless it merges nothing.
            is_unmerged = is_named and (self._has_aliases or len(self.twins.get(tensor, ())) > 1)
            is_setting = tensor.values.size == 1 and not self._usage.may_be_weight(tensor, [read])
            if is_unmerged or is_setting or (is_named and read.name != tensor.name):
                return Owner(read.name)
            return Owner(tensor.name, _use(tensor.reads, read))
        if not self._is_pytorchs:
            return Owner(tensor.name)
        if is_named:  # a clone is used as its original is, and a head that is tied to an embedding is not
            is_clone = any(x.name == tensor.name and _role(x) == _role(read) for x in tensor.reads)
            return Owner(read.name if is_clone else tensor.name)
        twins = self.twins[tensor]
        if names := self._given_names(tensor):
            return Owner(names[0])
        reads = [other for twin in twins for other in twin.reads]
        return Owner(twins[0].name, _use(reads, read) if self._has_cloned_layers else None)

    def undo_optimiser(self) -> bool:
        """That of the newer exporter. Returns whether the model has changed, which outdates the inventory."""
        return self._restore_biases() or self._restore_broadcasts()

    def _restore_broadcasts(self) -> bool:
        """It folds a parameter's repeats, such as those of a class token over the batch, into one tensor."""
        inventory, is_changed = self._inventory, False
        for name in dict.fromkeys(self._repeated):
            tensor = inventory.tensors.get(name)
            if not tensor or tensor.values.ndim < 3:
                continue
            once = values = tensor.values
            for axis in range(1 if tensor.is_filled else values.ndim - 1):
                if (once == (first := once.take([0], axis))).all():
                    once = first
            if once.size < values.size:
                names, is_changed = [inventory.new_name(f"{name}.{x}") for x in ("once", "shape")], True
                remove(inventory.graph, [name])
                add_initializer(inventory.model, names[1], from_array(np.array(values.shape, np.int64)))
                add_parameter(inventory, names[0], once)
                inventory.graph.node.insert(0, onnx.helper.make_node("Expand", names, [name]))
        return is_changed

    def _restore_biases(self) -> bool:
        """It drops a bias that is all zeros."""
        inventory, is_changed = self._inventory, False
        for node in inventory.nodes:
            if node.op_type not in ("Conv", "ConvTranspose", "Gemm") or len(node.input) != 2:
                continue
            name = self._placeholders.get(_argument(Read(node, 2)))
            weight = inventory.tensors.get(node.input[1])
            if name and weight and self._is_parameter[name]:
                settings = {given.name: given.i for given in node.attribute}
                is_first = node.op_type == "Conv" or settings.get("transB")
                size = weight.proto.dims[0] if is_first else weight.proto.dims[1] * settings.get("group", 1)
                node.input.append(inventory.new_name(name))
                add_parameter(inventory, node.input[2], np.zeros(size, weight.values.dtype))
                is_changed = True
        return is_changed

    def _declared_owner(self, tensor: StoredTensor, read: Read) -> Owner:
        sources, argument, is_single = self._sources[tensor.name], _argument(read), tensor.values.size == 1
        if (name := self._placeholders.get(argument)) and (sources or not is_single):
            return Owner(name, None, self._is_parameter[name])
        parameters = [name for name in sources if self._is_parameter[name]]
        if tensor.is_filled and len(tensor.reads) > 1:
            notes = _metadata(read.node)
            lacks_affine = not argument and read.node.op_type.endswith("Normalization")
            if _CALL in notes and (lacks_affine or (is_single and sources == [tensor.name])):
                return Owner(tensor.name, ("a literal", 0), False)
            use = (argument, 0) if argument else _use(tensor.reads, read)
            return Owner(tensor.name, use, bool(parameters))
        if len(parameters) != 1:
            return Owner(tensor.name, None, bool(parameters))
        # It was cut or turned on the way, so the call does not name it. A cloned layer has one of its own.
        own = f"{module_of(read.node)}.{parameters[0].rpartition('.')[2]}"
        is_cloned = len(tensor.reads) > 1 and own in self._is_parameter
        return Owner(own if is_cloned else parameters[0], None, True)

    def _given_names(self, tensor: StoredTensor) -> list[str]:
        names = {read.name: None for twin in self.twins.get(tensor, ()) for read in twin.reads}
        return [name for name in names if not _GENERATED_NAME.fullmatch(name)]


def module_of(node: onnx.NodeProto) -> str:
    """The path of the module that made it, if the exporter has noted that."""
    return "".join(_quoted(_metadata(node).get(_SCOPES, ""))[-2:-1])


def is_transpose(tensor: StoredTensor, twin: StoredTensor) -> bool:
    return tensor is not twin and not _equals(tensor, twin)


def add_parameter(inventory: Inventory, name: str, values: Array) -> None:
    tensor = from_array(values)
    tensor.metadata_props.add(key=_KIND, value="PARAMETER")
    add_initializer(inventory.model, name, tensor)


def _twins(tensors: Iterable[StoredTensor]) -> dict[StoredTensor, list[StoredTensor]]:
    """For each, all that equal it or its transpose."""
    alike: defaultdict[object, list[list[StoredTensor]]] = defaultdict(list)
    twins = {}
    for tensor in tensors:
        values = tensor.values
        groups = alike[values.dtype, *sorted(values.shape), values.flat[0], values.flat[-1]]
        release(values)
        matches = (x for x in groups if _equals(tensor, x[0]) or _equals(tensor, x[0], transposed=True))
        if (group := next(matches, None)) is None:
            groups.append(group := [])
        group.append(tensor)
        twins[tensor] = group
    return twins


def _equals(tensor: StoredTensor, other: StoredTensor, *, transposed: bool = False) -> bool:
    a, b = tensor.values, other.values.T if transposed else other.values
    is_equal = a.shape == b.shape and all((piece == b[box]).all() for box, piece in pieces(a))
    release(b)
    return is_equal


def _is_fresh_gain(tensor: StoredTensor, read: Read) -> bool:
    """A module's own factor of 0 or 1, which there would be no reason to store unless it is learned."""
    is_state = tensor.constant is None and re.fullmatch(r"\w+(\.\w+)+", read.name)
    is_factor = read.node.op_type == "Mul" and tensor.values.size == 1
    return bool(is_state and is_factor and tensor.values.item() in (0, 1))


def _role(read: Read) -> tuple[str, int]:
    return read.node.op_type, read.position


def _use(reads: Iterable[Read], read: Read) -> tuple[str, int]:
    """The layer, and its operand. The older exporter names the second call of `/norm/Mul` `/norm_1/Mul`."""
    first_call = re.sub(r"_\d+(?=/[^/]*$)", "", read.node.name)
    calls = (other.node for other in reads if first_call and other.node.name == first_call)
    return "".join(next(calls, read.node).output), read.position if read.node.op_type in LAYERS else 0


def _argument(read: Read) -> str:
    """What PyTorch passed for this input, to the call that the node came from. Empty if that is not known."""
    call, node = _metadata(read.node).get(_CALL, ""), read.node
    arguments = re.findall(r"%(\w+)", call)[1:]  # the first is the result
    if "aten.addmm" in call:
        arguments = [*arguments[1:], *arguments[:1]]
    position = 2 if node.op_type == "Add" and len(arguments) == 3 else read.position  # a layer's bias
    is_group_norm = node.op_type == "InstanceNormalization" and "group_norm." in call
    is_rearranged = is_group_norm or node.op_type in RECURRENT
    return "" if is_rearranged or position >= len(arguments) else str(arguments[position])


def _metadata(
    item: onnx.GraphProto | onnx.NodeProto | onnx.TensorProto | onnx.ValueInfoProto,
) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in item.metadata_props}


def _quoted(text: str) -> list[str]:
    return re.findall(r"'(.*?)'", text)
