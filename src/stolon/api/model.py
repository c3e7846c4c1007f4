"""A loaded model."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from stolon.api import feeds as checks
from stolon.api.summary import Summary, summarise
from stolon.core.boxes import box, unbox
from stolon.core.errors import InputError, StolonError
from stolon.core.ports import Port, Signature
from stolon.runtime.stopping import Stop, after, never
from stolon.runtime.variants import Variants, describe


class Model:
    """Made by `stolon.load`. Any number of threads may run it at once."""

    def __init__(self, signature: Signature, variants: Variants) -> None:
        self._signature = signature
        self._variants: Variants | None = variants
        self._required = {port.name for port in signature.inputs}
        self._output_names = [port.name for port in signature.outputs]
        self._contained = {port.name for port in signature.outputs if port.containers}

    @property
    def inputs(self) -> list[Port]:
        return list(self._signature.inputs)

    @property
    def outputs(self) -> list[Port]:
        return list(self._signature.outputs)

    def run(
        self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """The outputs by name, in the graph's order. They are the caller's, and `feeds` is never written."""
        return self._run(feeds, outputs, never if timeout is None else after(timeout))

    def _run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None, stop: Stop) -> dict[str, Any]:
        variants = self._open()
        if not isinstance(feeds, Mapping):
            raise InputError(f"feeds are a dict from input names to arrays, not {type(feeds).__name__}")
        ports: Sequence[Port] = self._signature.inputs
        overridden: tuple[str, ...] = ()
        if feeds.keys() != self._required:
            ports, overridden = checks.ports_for(self._signature, feeds)
        wanted = self._output_names if outputs is None else self._selected(outputs)
        arrays = []
        for port in ports:
            feed: Any = feeds.get(port.name)
            if port.containers:
                arrays.append(checks.boxed(port, feed))
                continue
            ready = (
                type(feed) is np.ndarray
                and feed.dtype is port.dtype
                and feed.flags.c_contiguous
                and feed.flags.aligned
            )
            arrays.append(feed if ready else checks.dense_array(port, feed))
        checks.check_shapes(ports, (array.shape for array in arrays))
        results: dict[str, Any] = dict(
            zip(self._output_names, variants.run(arrays, overridden, stop), strict=True)
        )
        for name in self._contained:  # a sequence's arrays may be feeds, weights or views of one another
            content = unbox(results[name])
            results[name] = [copy.copy(x) for x in content] if isinstance(content, list) else content
        return results if outputs is None else {name: results[name] for name in wanted}

    def summary(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Summary:
        """What a run on inputs of these shapes needs. A free size that is not given is taken as 1."""
        given = {name: tuple(shape) for name, shape in (shapes or {}).items()}
        ports, overridden = checks.ports_for(self._signature, self._required | given.keys())
        checks.check_shapes(
            (port for port in ports if port.name in given), (given[p.name] for p in ports if p.name in given)
        )
        named = {
            name: size
            for port in ports
            for name, size in zip(port.shape or (), given.get(port.name, ()), strict=False)
            if isinstance(name, str)
        }

        def shape_of(port: Port) -> tuple[int, ...]:
            assumed = (
                size if isinstance(size, int) else named.get(size or "", 1) for size in port.shape or ()
            )
            return given.get(port.name, tuple(assumed))

        def stand_in(port: Port) -> Any:
            return box([]) if port.is_boxed else np.broadcast_to(np.zeros((), port.dtype), shape_of(port))

        facts = describe([stand_in(port) for port in ports])
        variants = self._open()
        return summarise(variants.choose(facts, overridden) if given else variants.latest, facts)

    def close(self) -> None:
        """Frees the model's memory and threads once runs in flight have ended. Results stay valid."""
        self._variants = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Variants:
        if self._variants is None:
            raise StolonError("the model is closed")
        return self._variants

    def _selected(self, outputs: Sequence[str]) -> list[str]:
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        for name in names:
            if name not in self._output_names:
                hint = checks.suggestion(name, self._output_names)
                raise InputError(f"there is no output {name!r}{hint}; the model gives {self._output_names}")
        return [name for name in self._output_names if name in names]
