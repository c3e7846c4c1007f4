"""A graph that is elementwise throughout is one kernel, however many outputs it has.

The kernel reads all of a point before it writes any of it, so an optimizer updates its state in place.
"""

from collections.abc import Sequence

from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dtypes import is_native
from stolon.ir.graph import Graph
from stolon.ir.primitive import Kind

MOST_OUTPUTS = 4


def is_elementwise(graph: Graph) -> bool:
    outputs = graph.outputs or ()
    return (
        1 < len(set(outputs)) == len(outputs) <= MOST_OUTPUTS
        and len({x.shape for x in outputs}) == 1
        and all(x.node.primitive.kind is Kind.ELEMENTWISE and 0 not in x.shape for x in outputs)
        and all(x.primitive.kind in (Kind.SOURCE, Kind.ELEMENTWISE, Kind.VIEW) for x in graph.nodes)
        and all(is_native(x.dtype) for node in graph.nodes for x in node.outputs)
    )


def store_jointly(schedule: Schedule, values: Sequence[Lazy]) -> list[Lazy]:
    if not schedule.backend.has_room_for([x.term for x in values]):
        return [schedule.dense(x) for x in values]
    results = [Lazy.empty(x.dtype, x.shape) for x in values]
    schedule.compute(Assignment.of_several(values, results))
    return results
