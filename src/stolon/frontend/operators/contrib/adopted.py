"""The com.microsoft operators that the standard later adopted, which exporters write for older opsets."""

from stolon.frontend.operators import indexing, sampling, sources
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.reading import read_ints

operator("GatherND", domain="com.microsoft")(indexing.gather_nd)
operator("GridSample", domain="com.microsoft")(sampling.grid_sample)
operator("Trilu", domain="com.microsoft")(indexing.trilu)


@operator("ExpandDims", domain="com.microsoft")
def expand_dims(x: Value, axis: Value) -> Value:
    return ops.unsqueeze(x, *read_ints(ops.reshape(axis, ())))


@operator("Range", domain="com.microsoft")
def range_(context: Context, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return sources.range_(context, start, limit, delta or context.builder.constant(1, start.dtype))
