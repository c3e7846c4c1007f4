"""Chooses the tensors that training changes, and gives each of them an initializer of its own."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeAlias

import onnx

from stolon.core.errors import InputError, ModelError
from stolon.frontend.model_file import ModelFile
from stolon.train.model.buffers import Usage
from stolon.train.model.exporters import Owner, Provenance, is_transpose
from stolon.train.model.inventory import Inventory, Read, StoredTensor, add_initializer, remove
from stolon.train.model.modes import Norm, norm_of, training_norms
from stolon.train.model.names import is_matched, listed, names_of


class Selection(NamedTuple):
    """By the names of the main graph's initializers, once the model has been edited."""

    weights: dict[str, list[str]]  # with all the names that a glob may match
    conditional: list[str]  # the weights that a step may not use: a subgraph's, or those of only some outputs
    norms: list[Norm]


@dataclass(eq=False)
class _Share:
    """Those reads of a stored tensor that have one owner."""

    tensor: StoredTensor
    owner: Owner
    reads: list[Read]
    name: str = ""  # that it has, or will have once it is a tensor of its own


_Weight: TypeAlias = list[_Share]  # the first stands for it, and any others are copies


def select(
    file: ModelFile,
    outputs: Sequence[str],
    globs: Sequence[str],
    fixed: Collection[str] = (),
    adapters: Collection[str] = (),
) -> Selection:
    """The weights behind `outputs` that are `adapters` or that the globs match, and the running statistics.

    An exact name selects a tensor even if it does not look like a weight. Any `fixed` initializers are the
    weights as they stand, in place of all that.
    """
    inventory = Inventory(file)
    provenance = Provenance(inventory, usage := Usage(inventory, outputs))
    if globs and not fixed and provenance.undo_optimiser():
        return select(file, outputs, globs, adapters=adapters)
    norms = training_norms(inventory)
    statistics = {read.key for _, *pair in norms for read in pair}

    def owner_of(tensor: StoredTensor, read: Read) -> Owner:
        if read.key in statistics:
            return provenance.owner(tensor, read)._replace(is_parameter=False)
        return Owner(tensor.name) if fixed else provenance.owner(tensor, read)

    shares: list[_Share] = []
    for tensor in inventory.tensors.values():
        owned: defaultdict[Owner, list[Read]] = defaultdict(list)
        if tensor.name in fixed:
            owned[Owner(tensor.name)] = []
        for read in tensor.reads:
            owned[owner_of(tensor, read)].append(read)
        shares += _named(inventory, [_Share(tensor, owner, reads) for owner, reads in owned.items()])
    if fixed:
        weights = [[share] for share in shares if share.name in fixed]
    else:
        weights = _choose(_tied(shares, provenance, usage), usage, outputs[0], globs, adapters)

    by_read = {read.key: share for share in shares for read in share.reads}
    changing = {share.tensor for share in chain(*weights, map(by_read.__getitem__, statistics))}
    outermost, paths = set(map(id, inventory.graph.node)), [inventory.behind([name]) for name in outputs]

    def is_always_used(weight: _Weight) -> bool:
        nodes = [node for share in weight for node, _ in share.reads if id(node) in outermost]
        return all(any(not path.isdisjoint(node.output) for node in nodes) for path in paths)

    names = {weight[0].name: _names(weight, usage) for weight in weights}
    conditional = [weight[0].name for weight in weights if not (fixed or is_always_used(weight))]
    _give_initializers(inventory, [share for share in shares if share.tensor in changing], weights)
    return Selection(
        names,
        conditional,
        [norm_of(node, by_read[mean.key].name, by_read[variance.key].name) for node, mean, variance in norms],
    )


def _named(inventory: Inventory, shares: list[_Share]) -> list[_Share]:
    """Those of one tensor. One keeps its name, and one that is behind an Identity takes that node's."""
    keeper = next((x for x in shares if x.owner.name == x.tensor.name), shares[0] if shares else None)
    taken = set()
    for share in shares:
        wish = share.owner.name
        is_alias = wish != share.tensor.name and wish not in taken and share.reads[0].name == wish
        share.name = share.tensor.name if share is keeper else wish if is_alias else inventory.new_name(wish)
        taken.add(share.name)
    return shares


def _tied(shares: Sequence[_Share], provenance: Provenance, usage: Usage) -> list[_Weight]:
    """Those that the output depends on, with the copies that an exporter made of them."""
    tied: defaultdict[object, _Weight] = defaultdict(list)
    for share in shares:
        tensor = share.tensor
        original = tensor if tensor.is_filled else provenance.twins.get(tensor, [tensor])[0]
        tied[original, share.owner].append(share)
    return [weight for weight in tied.values() if any(usage.on_the_way(share.reads) for share in weight)]


def _names(weight: _Weight, usage: Usage) -> list[str]:
    """Its own, and those of the nodes that use it and of their modules."""
    nodes = (names_of(node) for share in weight for node, _ in usage.on_the_way(share.reads))
    return list(chain(*((share.name, share.owner.name) for share in weight), *nodes))


def _choose(
    candidates: list[_Weight], usage: Usage, output: str, globs: Sequence[str], adapters: Collection[str]
) -> list[_Weight]:
    def is_weight(share: _Share) -> bool:
        reads, declared = usage.on_the_way(share.reads), share.owner.is_parameter
        if not usage.moves_the_output(reads):
            return False
        return usage.looks_like_weight(share.tensor, reads) if declared is None else declared

    def may_be_weight(share: _Share) -> bool:
        reads = usage.on_the_way(share.reads)
        return share.owner.is_parameter is None and usage.may_be_weight(share.tensor, reads)

    def is_named(weight: _Weight, glob: str) -> bool:
        return any(glob in (share.name, share.owner.name) for share in weight)

    if not candidates:
        raise ModelError(f"the output {output!r} depends on no stored float tensor: nothing can be trained")
    chosen = {x[0] for x in candidates if x[0].name in adapters}
    if adapters and not chosen:
        raise InputError(f"targets: the output {output!r} depends on none of the matmuls that they match")
    weights = [x for x in candidates if globs and any(map(is_weight, x))]
    weights = weights or [x for x in candidates if may_be_weight(x[0])]  # a model that is trained has some
    for glob in globs:
        found = [x for x in candidates if is_named(x, glob)]
        if not (found := found or [x for x in weights if is_matched(_names(x, usage), glob)]):
            names = (x[0].owner.name for x in weights or candidates)
            raise InputError(
                f"trainable: {glob!r} matches no weight behind the output {output!r}, and no node that "
                f"uses one. Its float tensors include {listed(names)}"
            )
        chosen.update(x[0] for x in found)
    return [x for x in candidates if x[0] in chosen]


def _give_initializers(inventory: Inventory, shares: Sequence[_Share], weights: Sequence[_Weight]) -> None:
    """Each share gets one in the main graph. A copy of a weight becomes a node that reads the weight."""
    graph, originals = inventory.graph, {x: weight[0] for weight in weights for x in weight[1:]}
    staying = {tensor.name for tensor in graph.initializer} - {share.name for share in originals}
    moving = [share for share in shares if share.name not in staying]
    remove(graph, {share.name for share in moving})
    for share in shares:
        for node, position in share.reads:
            if share.name != share.tensor.name:
                node.input[position] = share.name
    for share in moving:
        if original := originals.get(share):
            operator = "Transpose" if is_transpose(share.tensor, original.tensor) else "Identity"
            graph.node.insert(0, onnx.helper.make_node(operator, [original.name], [share.name]))
        else:
            add_initializer(inventory.model, share.name, share.tensor.proto)
