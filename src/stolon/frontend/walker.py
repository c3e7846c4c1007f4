"""Lowers nodes one by one: by a function of the model, by an operator, by its body, or by the fallback."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import onnx

import stolon.frontend.operators  # noqa: F401  (declares the operators)
from stolon.core.dtypes import F32, I64
from stolon.core.errors import InputError, MemoryLimitError, ModelError
from stolon.frontend import fallback, halves, registry, schemas
from stolon.frontend.containers import AnyValue
from stolon.frontend.nodes import callee, instantiate, name_of, opsets_of, subgraphs
from stolon.frontend.registry import Unsupported
from stolon.frontend.subgraph import Frame, GraphWalker, Subgraph
from stolon.ir.assumptions import Undecided
from stolon.ir.origin import Origin
from stolon.ir.primitive import Mismatch, expect

# The net under the operators' own checks. `tests/stress/mutants.py` counts what falls into it as a fault.
_UNCHECKED = TypeError, AttributeError, ValueError, LookupError, ArithmeticError, StopIteration, RuntimeError


class Walker(GraphWalker):
    def nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], frame: Frame, scope: str
    ) -> list[AnyValue]:
        rounding = halves.Rounding(nodes, outputs)
        for index, node in enumerate(nodes):
            name = frame.prefix + name_of(node)
            origin = frame.credit or Origin(name, node.op_type)
            self.builder.enter(origin, f"{scope}{index}")
            try:
                results = self._node(node, frame, origin, f"{scope}{index}")
                expect(not any(node.output[len(results) :]), f"has only {len(results)} outputs to give")
                if not frame.credit and (converted := rounding.asked_by(node, frame.names, results)):
                    results = [self.builder.rounded(converted)]
            except InputError:
                raise
            except Mismatch as error:
                self._doubt_guesses(error)
                blamed = InputError if self.builder.assume.bindings else ModelError
                raise blamed(f"{origin}: {error}") from error
            except MemoryError as error:
                raise MemoryLimitError(f"{origin} needs more memory than there is: {error}") from error
            except _UNCHECKED as error:
                schemas.check_form(node, frame.opsets, origin)
                self._doubt_guesses(error)
                inputs = [frame.names.get(name) if name else None for name in node.input]
                fault = schemas.type_fault(node, frame.opsets.get(node.domain, 0), inputs)
                fault = fault or f"{type(error).__name__}: {error}"
                raise ModelError(f"{origin} is invalid: {fault}") from error
            frame.names.update(zip(node.output, results, strict=False))
        return [self.look_up(frame, name) for name in outputs]

    def _doubt_guesses(self, error: Exception) -> None:
        if self.builder.assume.guesses:  # the fault may lie with one of them, so a run has to tell
            raise Undecided from error

    def _node(self, node: onnx.NodeProto, frame: Frame, origin: Origin, scope: str) -> Sequence[AnyValue]:
        inputs = [self.look_up(frame, name) if name else None for name in node.input]
        domain, opset = node.domain, frame.opsets.get(node.domain, 0)
        if function := self.functions.get(callee(node)):
            inner = Frame(opsets_of(self.model.proto), prefix=f"{origin.name}/")
            # A call is known by its results' names, since its position changes from stage to stage.
            inner.names.update(frame.counted(zlib.crc32(" ".join(node.output).encode())))
            return self._call(function, node, inputs, inner, scope)

        reason = "has no implementation for these attributes and types"
        if lowering := registry.find(domain, node.op_type, opset):
            wanted = tuple(map(bool, node.output))
            context = registry.Context(self.builder, node.op_type, opset, wanted, frame.counter)
            try:
                attrs = {_snake_case(x.name): self._attribute(x, frame, scope) for x in node.attribute}
                results = lowering(context, *inputs, **attrs)
            except Unsupported as error:
                reason = str(error)
            except ModelError as error:
                raise ModelError(f"{origin}: {error}") from error
            else:
                return results if isinstance(results, list | tuple) else [results]

        schemas.check_form(node, frame.opsets, origin)
        if function := schemas.standard_function(node, opset, inputs):
            inner = Frame(frame.opsets, credit=origin)
            inner.names.update(frame.counted())
            return self._call(function, node, inputs, inner, scope)
        if subgraphs(node.attribute) or not fallback.can_evaluate(domain, node.op_type, opset):
            raise ModelError(f"{origin} is unsupported: {reason}")
        self.state.fallback_ops.add(origin.op_type)
        return fallback.evaluate(self.builder, node, frame.opsets, inputs)

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: list[AnyValue],
        frame: Frame,
        scope: str,
    ) -> list[AnyValue]:
        expect(
            len(inputs) <= len(function.input) and len(node.output) <= len(function.output),
            f"the function has only {len(function.input)} inputs and {len(function.output)} outputs",
        )
        frame = replace(frame, opsets={**frame.opsets, **opsets_of(function)})
        frame.names.update(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)))
        wanted = [name if wish else "" for name, wish in zip(function.output, node.output, strict=False)]
        frame.names[""] = None
        return self.nodes(instantiate(function, node), wanted, frame, f"{scope}/")

    def _attribute(self, attribute: onnx.AttributeProto, frame: Frame, scope: str) -> Any:
        """Numbers, text, arrays and subgraphs; a list of them becomes a tuple."""

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return tuple(map(plain, value))
            if isinstance(value, onnx.TensorProto):
                return self.model.array(value)
            if isinstance(value, onnx.SparseTensorProto):
                return self.model.dense_array(value)
            if isinstance(value, onnx.GraphProto):
                return Subgraph(self, value, frame, f"{scope}/{attribute.name}")
            return value.decode() if isinstance(value, bytes) else value

        # A forest's lists have millions of items, which cannot each have a call.
        match None if attribute.ref_attr_name else attribute.type:
            case attribute.INTS:
                return registry.Numbers(attribute.ints, I64)
            case attribute.FLOATS:
                return registry.Numbers(attribute.floats, F32)
            case attribute.STRINGS:
                return tuple(map(bytes.decode, attribute.strings[:]))
        return plain(onnx.helper.get_attribute_value(attribute))


@lru_cache(256)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
