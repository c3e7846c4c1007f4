"""A loss over many classes, which never holds all its logits.

The model's last matmul is done again for a part of the rows at a time, and each part is differentiated at
once. Only gradients of the matmul's operands remain, so no product is computed twice.
"""

from collections.abc import Callable
from functools import reduce

from stolon.core.dims import Dim, product
from stolon.core.dtypes import is_float
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import Kind
from stolon.passes.autodiff import gradients
from stolon.passes.decoding.last_row import multiplies_rows
from stolon.passes.simplify import reshaped
from stolon.program.objective import Mean

MANY_CLASSES = 8192
DEEPEST = 10  # operations after the matmul, such as a bias, an adapter's sum and a soft cap
PARTS = 8  # each reads the matmul's weights twice


def by_parts(loss: Callable[[Value, Value], Mean], logits: Value, labels: Value) -> Mean:
    """`loss` is a sum over the rows."""
    classes, rows = logits.shape[-1], product(labels.shape)
    if not (isinstance(classes, int) and classes >= MANY_CLASSES and _comes_by_rows(logits)):
        return loss(logits, labels)
    means, slopes = [], dict[Value, list[Value]]()
    for number in range(PARTS):
        start = rows * number // PARTS
        part = _Part(start, rows * (number + 1) // PARTS - start)
        mean = loss(part.computed(logits), ops.sliced(reshaped(labels, (rows,)), 0, start, part.size))
        found = gradients(mean.total, [*part.sources.values()])
        for source, slope in zip(part.sources, found, strict=True):
            earlier = slopes.setdefault(source, [])
            earlier.append(earlier.pop() + slope if earlier and source in part.shared else slope)
        means.append(mean)
    right, judged = zip(*(mean.hits for mean in means if mean.hits), strict=True)
    return Mean(
        reduce(Value.__add__, (mean.total for mean in means)),
        reduce(Value.__add__, (logits.builder.value(mean.terms, logits.dtype) for mean in means)),
        (reduce(Value.__add__, right), reduce(Value.__add__, judged)),
        [(source, reshaped(ops.concat(parts, 0), source.shape)) for source, parts in slopes.items()],
    )


def _comes_by_rows(x: Value, depth: int = DEEPEST) -> bool:
    """Whether it is a matmul's result, perhaps reshaped, or with elementwise work on it."""
    node = x.node
    if not depth or product(x.shape[:-1]) == 1:
        return False
    if multiplies_rows(node):
        return is_float(node.inputs[0].dtype)
    if x.op == "reshape":
        return node.inputs[0].shape[-1:] == x.shape[-1:] and _comes_by_rows(node.inputs[0], depth - 1)
    if node.primitive.kind is not Kind.ELEMENTWISE or not all(is_float(y.dtype) for y in node.inputs):
        return False
    by_row = [y for y in node.inputs if product(y.shape[:-1]) != 1]
    return all(y.shape == x.shape for y in by_row) and any(_comes_by_rows(y, depth - 1) for y in by_row)


class _Part:
    def __init__(self, start: Dim, size: Dim) -> None:
        self.start, self.size = start, size
        self.sources: dict[Value, Value] = {}  # what stands for each here, where its gradient is taken
        self.shared: set[Value] = set()  # the sources that every part reads whole

    def computed(self, x: Value, depth: int = DEEPEST) -> Value:
        """Its rows, as a matrix."""
        if not _comes_by_rows(x, depth):
            return self._whole(x) if product(x.shape[:-1]) == 1 else self._cut(x)
        node = x.node
        if multiplies_rows(node):
            rows, *weights = node.inputs
            operands = [self._cut(rows), *(map(self._whole, weights) if x.op == "dot" else weights)]
        else:
            operands = [self.computed(operand, depth - 1) for operand in node.inputs]
        return operands[0] if x.op == "reshape" else x.builder.emit(x.op, *operands, **node.attrs)

    def _cut(self, x: Value) -> Value:
        matrix = reshaped(x, (product(x.shape[:-1]), x.shape[-1]))
        return self._source(x, ops.sliced(matrix, 0, self.start, self.size))

    def _whole(self, x: Value) -> Value:
        matrix = reshaped(x, (1, 1, *x.shape)[-2:])
        self.shared.add(x)
        return matrix if x.array is not None else self._source(x, matrix)

    def _source(self, x: Value, matrix: Value) -> Value:
        """A node of its own, since a tied weight also leads to the rows, and that gradient comes later."""
        if x not in self.sources:
            (self.sources[x],) = x.builder.append("reshape", [matrix], {"shape": matrix.shape}, [matrix])
        return self.sources[x]
