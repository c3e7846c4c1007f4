"""The arithmetic on whole buffers that follows a backward pass."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx.parser

from stolon.core.dtypes import F64, Array, DType
from stolon.loading.linking import link, programs_for
from stolon.runtime.executor.request import Request
from stolon.runtime.executor.resources import SharedResources
from stolon.train.optimizers import Optimizer
from stolon.train.state import ROW

_Kernel = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


class Updates:
    """Three small models. They write into buffers that exist, so they fit wherever a backward pass does."""

    def __init__(self, optimizer: Optimizer, dtype: DType, shared: SharedResources) -> None:
        self._optimizer, self._dtype, self._shared = optimizer, dtype, shared
        self._type = "double" if dtype == F64 else "float"
        self._squares = self._compile(
            f"({self._matrices('g')}) => ({self._type}[N,1] sums)",
            "last = Constant<value_ints = [1]>()  sums = ReduceSumSquare(g, last)",
        )
        self._sum = self._compile(f"({self._matrices('a', 'b')}) => ({self._matrices('c')})", "c = Add(a, b)")
        names, states = list(optimizer.coefficients(0, 1)), ("w", *optimizer.states)
        self._update = self._compile(
            f"({self._type}[{len(names)}] coefficients, {self._matrices('g', *states)}) "
            f"=> ({self._matrices(*(f'new_{name}' for name in states))})",
            f"""{", ".join(names)} = Split<num_outputs = {len(names)}>(coefficients)
            zero = Constant<value = {self._type} {{0}}>()  tiny = Constant<value = {self._type} {{1e-36}}>()
            {optimizer.nodes}""",
            len(states),
        )

    def norm(self, buffer: Array, sums: Array) -> float:
        """Not finite only if an element is not. `sums` has room for a number from each row."""
        squared = float(np.asarray(self._squares([buffer], [sums])[0]).sum(dtype=F64))
        if squared == math.inf:  # perhaps only a square overflowed
            return math.hypot(*(math.hypot(*row.tolist()) for row in np.asarray(buffer)))
        return math.sqrt(squared)

    def add(self, total: Array, gradients: Array) -> None:
        self._sum([total, gradients], [total])

    def update(self, states: Sequence[Array], gradients: Array, coefficients: Mapping[str, float]) -> None:
        """`states` are the weights, and then the optimizer's own."""
        self._update([np.array([*coefficients.values()], self._dtype), gradients, *states], states)

    def _matrices(self, *names: str) -> str:
        return ", ".join(f"{self._type}[N,{ROW}] {name}" for name in names)

    def _compile(self, signature: str, nodes: str, supplied: int = 1) -> _Kernel:
        text = f'<ir_version: 10, opset_import: ["" : 21]> update {signature} {{ {nodes} }}'
        model, shared = onnx.parser.parse_model(text), self._shared
        matrices = [i for i, port in enumerate(model.graph.input) if port.name != "coefficients"]
        programs = programs_for(model, shared, None, "exact")
        variants = link(
            programs, "the optimizer", shared, supplied=range(supplied), resident=matrices
        ).variants
        return lambda inputs, outputs: variants.run(inputs, (), Request(out=dict(enumerate(outputs))))
