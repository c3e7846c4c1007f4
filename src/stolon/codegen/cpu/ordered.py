"""Kernels whose elements depend on earlier ones: running reductions and scatters."""

from contextlib import ExitStack

from stolon.codegen.builder import arithmetic
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.terms import varies_along
from stolon.core.dims import ceil_div, minimum, product


def cumulate(k: CpuKernel, work: Assignment, combine: str, axis: int) -> None:
    """A unit walks down `axis`, for one element or, if the last axis is another, a vector of them."""
    last = len(work.shape) - 1
    lanes = 1 if axis == last or work.shape[last] == 1 else k.lanes
    grid = [*work.shape[:last], ceil_div(work.shape[last], lanes)]
    grid[axis] = 1
    with k.share(grid, work.shape[axis] * (work.cost + 4)) as indices:
        mask = None
        if lanes > 1:
            indices[last], count = k.block(indices[last], lanes, work.shape[last])
            mask = k.first_lanes(count, lanes)
        total = k.variable(arithmetic.neutral(k, combine, work.value.dtype, lanes))
        with k.loop(0, k.size(work.shape[axis])) as indices[axis]:
            point = VectorPoint(k, indices, lanes, mask)
            total.set(arithmetic.apply(combine, total.get(), point.value(work.value)))
            point.write(work.destination, total.get())


def scatter(k: CpuKernel, assignment: Assignment, combine: str | None) -> None:
    """One unit, so that repeated indices meet in order. Only runs of neighbours are vectorised."""
    work = assignment.in_loop_order(list(range(len(assignment.shape))))
    destination = work.destination
    assert destination.buffer is not None
    memory = k.writes(destination.buffer)
    contiguous = destination.strides[-1] == 1 and not any(
        varies_along(x.position, -1) for x in destination.lookups
    )
    lanes = k.lanes if contiguous else 1

    with k.share([minimum(product(work.shape), 1)], 1), ExitStack() as loops:
        indices: list[Index] = [loops.enter_context(k.loop(0, k.size(size))) for size in work.shape[:-1]]

        def step(column: Index, mask: Reg | None) -> None:
            point = VectorPoint(k, [*indices, column], lanes, mask)
            value, place = point.value(work.value).splat(lanes), memory + point.locate(destination)[0]
            if combine is not None:
                value = arithmetic.apply(combine, place.load(lanes, mask), value)
            place.store(value, mask)

        k.each_vector(k.size(work.shape[-1]), step, lanes)
