"""What a session says of its inputs and outputs."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stolon.compat.ort.element_types import type_text
from stolon.core.memo import cached_property
from stolon.core.ports import Port, Signature
from stolon.loading.sources import ModelLike, open_source
from stolon.system import forks
from stolon.system.finalisers import finalise


class NodeArg:
    def __init__(self, port: Port, complete: Callable[[Port], Port]) -> None:
        self.name, self.type, self._port, self._complete = port.name, type_text(port), port, complete

    @property
    def shape(self) -> list[int | str | None]:
        """Worked out only when it is read, since most callers want only the name."""
        is_tensor = self._port.containers in ((), ("optional",))
        return list(self._complete(self._port).shape or ()) if is_tensor else []

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class Shapes:
    """Fills in outputs by ONNX's own inference. A compiled program's shapes hold only under its guards."""

    def __init__(
        self, model: ModelLike, signature: Signature, named: Mapping[str, int], denoted: Mapping[str, int]
    ) -> None:
        self._source = open_source(model)  # now, since the file may be gone when a shape is asked for
        finalise(self, self._source.close)
        self._names = {size for port in signature.inputs for size in port.shape or () if size is not None}
        self._sizes: dict[Any, int] = dict(named)  # by a size's name, or by an input's name and an axis
        if denoted:
            self._add_denoted(denoted)

    def of_input(self, port: Port) -> Port:
        sizes = self._sizes
        shape = (sizes.get((port.name, axis), sizes.get(x, x)) for axis, x in enumerate(port.shape or ()))
        return replace(port, shape=port.shape and tuple(shape))

    def of_output(self, port: Port) -> Port:
        return self.of_input(self._completed(port))

    def _add_denoted(self, denoted: Mapping[str, int]) -> None:
        with forks.excluded():
            from stolon.frontend.model_file import ModelFile

            inputs = ModelFile(self._source).proto.graph.input
        for info in inputs:
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                if (denotation := dim.denotation.lower()) in denoted and not dim.HasField("dim_value"):
                    self._sizes[dim.dim_param or (info.name, axis)] = denoted[denotation]

    def _completed(self, port: Port) -> Port:
        if port.shape is not None and all(isinstance(x, int) or x in self._names for x in port.shape):
            return port
        shape, names = self._inferred[port.name].shape, self._names | set(port.shape or ())
        # Inference makes up names for the sizes that it does not know.
        return replace(
            port, shape=shape and tuple(x if isinstance(x, int) or x in names else None for x in shape)
        )

    @cached_property
    def _inferred(self) -> dict[str, Port]:
        with forks.excluded():
            import onnx  # a warm start does without it

            from stolon.frontend.model_file import ModelFile

            model = ModelFile(self._source)
            with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
                model.proto = onnx.shape_inference.infer_shapes(model.proto, data_prop=True)
            return {port.name: port for port in model.signature().outputs}
