"""A graph that is an attribute. It is either inlined, or set aside to become a program of its own."""

import copy
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from stolon.core.dims import symbols_in
from stolon.core.dtypes import I64, Array
from stolon.core.errors import ModelError
from stolon.frontend.containers import AnyValue, TypeHint, declared, from_value, hint_of
from stolon.frontend.halves import WideningBuilder
from stolon.frontend.model_file import ModelFile
from stolon.frontend.nodes import local_functions, nodes_in
from stolon.frontend.structure import sort_nodes
from stolon.ir import ops
from stolon.ir.assumptions import Assumptions, Undecided
from stolon.ir.counters import COUNTER
from stolon.ir.graph import Value
from stolon.ir.origin import Origin
from stolon.ir.primitive import expect
from stolon.storage.pieces import contiguous, pieces

MOST_UNROLLED_TRIPS = 16
MOST_UNROLLED_NODES = 1024  # in one program
MOST_CONDITIONS = 4  # on inputs, in one program; each may double the number of its variants


@dataclass(frozen=True)
class Frame:
    """What the nodes of one graph or function see."""

    opsets: Mapping[str, int]
    names: ChainMap[str, AnyValue] = field(default_factory=ChainMap)
    prefix: str = ""  # of its nodes' names: the calls that lead to it
    credit: Origin | None = None  # the node that it spells out, if it is the body of a standard operator

    @property
    def counter(self) -> Value | None:
        """That of the random operators, if the program has one."""
        counter = self.names.get(COUNTER.name)
        return counter if isinstance(counter, Value) else None

    def counted(self, *counts: int) -> dict[str, AnyValue]:
        """The names that give an inner frame this one's counter, with `counts` appended."""
        if (counter := self.counter) is None:
            return {}
        return {COUNTER.name: ops.concat([counter, counter.builder.constant(counts, I64)], 0)}


@dataclass(frozen=True)
class Closure:
    """All that lowering a subgraph on its own takes. It is fed its parameters, and then `captured`."""

    graph: onnx.GraphProto
    frame: Frame  # with no names
    constants: Mapping[str, Array]
    captured: tuple[str, ...]
    inputs: tuple[TypeHint, ...]

    def walk(self, walker: "GraphWalker", inputs: Sequence[AnyValue], scope: str) -> list[AnyValue]:
        count = len(inputs) - len(self.captured)
        names: dict[str, AnyValue] = dict(zip(self.captured, inputs[count:], strict=True))
        names |= {name: walker.builder.constant(array) for name, array in self.constants.items()}
        return walker.graph(self.graph, replace(self.frame, names=ChainMap(names)), inputs[:count], scope)

    def key(self) -> str:
        """Covers what it computes and not the hints, so that a model's variants share their bodies."""
        digest = hashlib.sha256(self.graph.SerializeToString())
        digest.update(repr((self.frame, self.captured, len(self.inputs))).encode())
        for name, array in self.constants.items():
            digest.update(repr((name, array.dtype.name, array.shape)).encode())
            for _, dense in pieces(contiguous(array).reshape(-1)):
                digest.update(
                    repr(dense.tolist()).encode() if array.dtype.hasobject else dense.view(np.uint8).data
                )
        return digest.hexdigest()


@dataclass
class LoweringState:
    """What lowering yields beside the graph."""

    closures: dict[str, Closure] = field(default_factory=dict)  # the bodies that control flow names
    fallback_ops: set[str] = field(default_factory=set)


class GraphWalker(ABC):
    """Keeps track of names from graph to subgraph. `walker.py` adds how the nodes are lowered."""

    def __init__(self, model: ModelFile, assume: Assumptions, state: LoweringState) -> None:
        self.model, self.builder, self.state = model, WideningBuilder(assume), state
        self.functions = local_functions(model.proto)
        self.unrolled_nodes = 0
        self.conditions: set[Value] = set()  # those that the program is specialised on

    @abstractmethod
    def nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], frame: Frame, scope: str
    ) -> list[AnyValue]: ...

    def for_trial(self) -> "GraphWalker":
        """A walker whose work is thrown away. It blames no mismatch on the model, and unrolls nothing."""
        walker = type(self)(self.model, Assumptions(self.builder.assume.bindings), self.state)
        walker.builder.assume.guesses, walker.unrolled_nodes = 1, MOST_UNROLLED_NODES + 1
        return walker

    def graph(
        self, graph: onnx.GraphProto, outer: Frame, arguments: Sequence[AnyValue], scope: str
    ) -> list[AnyValue]:
        """A subgraph's results. `scope` starts the names of its symbols."""
        frame = self.enter(graph, outer)
        parameters = [info.name for info in graph.input]
        if len(parameters) != len(arguments):  # old exporters list initializers among the inputs
            parameters = [name for name in parameters if name not in frame.names.maps[0]]
        if len(parameters) != len(arguments):
            raise ModelError(f"gives {len(arguments)} values to a graph of {len(parameters)} inputs")
        frame.names.update(zip(parameters, arguments, strict=True))
        return self.nodes(graph.node, [output.name for output in graph.output], frame, scope)

    def enter(self, graph: onnx.GraphProto, outer: Frame) -> Frame:
        """A frame inside `outer` that holds the graph's initializers."""
        names = outer.names.new_child()
        for tensor in graph.initializer:
            names[tensor.name] = self.builder.constant(self.model.array(tensor))
        for sparse in graph.sparse_initializer:
            names[sparse.values.name] = self.builder.constant(self.model.dense_array(sparse))
        return replace(outer, names=names)

    def look_up(self, frame: Frame, name: str) -> AnyValue:
        if name not in frame.names:  # a graph that is passed to a function cannot see its caller's values
            raise ModelError(f"{self.builder.origin} needs {name!r}, which is not in its scope")
        return frame.names[name]


@dataclass(frozen=True)
class Trial:
    """What lowering a subgraph for a try showed."""

    results: list[TypeHint]
    keeps_going: bool = False  # as a loop's body, it seems not to end the loop


class Subgraph:
    def __init__(self, walker: GraphWalker, graph: onnx.GraphProto, frame: Frame, scope: str) -> None:
        self.graph = graph
        self._walker, self._frame, self._scope, self._copies = walker, frame, scope, itertools.count()

    @property
    def is_counted(self) -> bool:
        """If so, the last value that it captures is the counter of the random operators."""
        return self._frame.counter is not None

    def in_turn(self, turn: int) -> "Subgraph":
        """The body in one turn of its loop, for which random operators draw anew."""
        body = copy.copy(self)
        body._frame = replace(self._frame, names=self._frame.names.new_child(self._frame.counted(turn)))
        return body

    def inline(self, arguments: Sequence[AnyValue]) -> list[AnyValue]:
        builder = self._walker.builder
        origin, scope = builder.origin, f"{self._scope}:{next(self._copies)}/"
        results = self._walker.graph(self.graph, self._frame, arguments, scope)
        builder.enter(origin, scope)
        return results

    def may_unroll(self, trips: int) -> bool:
        total = self._walker.unrolled_nodes + trips * sum(1 for _ in nodes_in(self.graph))
        if allowed := 0 < trips <= MOST_UNROLLED_TRIPS and total <= MOST_UNROLLED_NODES:
            self._walker.unrolled_nodes = total
        return allowed

    def may_specialise(self, condition: Value) -> bool:
        if len(conditions := self._walker.conditions) < MOST_CONDITIONS:
            conditions.add(condition)
        return condition in conditions

    def try_lowering(self, parameters: Sequence[TypeHint]) -> Trial:
        """Falls back on the declared types, which are often missing or vague."""
        closure, walker = self._closure(parameters)[0], self._walker.for_trial()
        stated = Trial([declared(output.type) for output in self.graph.output])
        inputs: list[AnyValue] = []
        for hint in closure.inputs:
            if hint.dtype is None or hint.shape is None or None in hint.shape:
                return stated
            shape = tuple(size for size in hint.shape if size is not None)
            inputs.append(from_value(walker.builder.input(hint.dtype, shape), hint))
        try:
            results = closure.walk(walker, inputs, f"{self._scope}:try/")
        except Undecided:
            return stated
        outer = symbols_in(*(size for x in inputs if isinstance(x, Value) for size in x.shape))
        first = results[0] if results else None
        keeps_going = isinstance(first, Value) and (
            first in inputs[1:2] or (first.array is not None and bool(first.array.all()))
        )
        return Trial([hint_of(result).over(outer) for result in results], keeps_going)

    def detach(self, parameters: Sequence[TypeHint]) -> tuple[str, list[AnyValue]]:
        """The name of its program, and the values that it captures."""
        closure, captured = self._closure(parameters)
        key = closure.key()
        self._walker.state.closures[key] = closure
        return key, captured

    def _closure(self, parameters: Sequence[TypeHint]) -> tuple[Closure, list[AnyValue]]:
        outer = {name: self._walker.look_up(self._frame, name) for name in sort_nodes(self.graph)}
        # Constants stay constants, so that weights are packed and sizes are known.
        constants = {
            name: x.array for name, x in outer.items() if isinstance(x, Value) and x.array is not None
        }
        captured = {name: x for name, x in outer.items() if name not in constants} | self._frame.counted()
        inputs = (*parameters, *map(hint_of, captured.values()))
        frame = replace(self._frame, names=ChainMap())
        return Closure(self.graph, frame, constants, tuple(captured), inputs), list(captured.values())

    def expect_outputs(self, least: int) -> None:
        count = len(self.graph.output)
        expect(count >= least, f"its graph {self.graph.name!r} has {count} outputs, and needs {least}")
