"""Kernels whose elements depend on earlier ones: running reductions and scatters."""

from contextlib import ExitStack

from stolon.codegen.builder import arithmetic
from stolon.codegen.builder.values import Index, least
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import typical
from stolon.codegen.expressions.terms import Access
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.point import ThreadPoint
from stolon.codegen.gpu.subgroups import Subgroup, SubgroupLayout
from stolon.core.dims import Dim, Shape, bounds, ceil_div, exact_quotient, maximum, minimum, product

SPAN = 32  # elements that a thread runs along, while its subgroup can still grow
BUSY_THREADS, MOST_OWNERS, UPDATES_PER_OWNER = 1 << 14, 64, 8


def cumulate(k: GpuKernel, work: Assignment, combine: str, axis: int) -> None:
    """Each member of a subgroup has a span of the row, and starts from the totals of the earlier spans."""
    length, neutral = work.shape[axis], arithmetic.neutral(k, combine, work.value.dtype)
    rows = [1 if other == axis else size for other, size in enumerate(work.shape)]
    spans_vary = k.target.is_batch_invariant and not isinstance(length, int)
    is_serial = neutral.is_float and (combine == "mul" or spans_vary)  # a span's product may overflow alone
    along_rows = work.destination.strides[axis] == 1
    subgroup = Subgroup(
        k, SubgroupLayout.of(product(rows), 1 if is_serial else length, SPAN, along_rows, k.largest_group)
    )
    indices, span = k.unravel(subgroup.row, rows), k.size(ceil_div(length, subgroup.size))
    start, total = subgroup.member * span, k.variable(neutral)

    def run(writes: bool) -> None:
        with k.when(subgroup.has_row), k.loop(start, least(start + span, k.size(length))) as indices[axis]:
            point = ThreadPoint(k, indices)
            total.set(arithmetic.apply(combine, total.get(), point.value(work.value)))
            if writes:
                point.write(work.destination, total.get())

    if subgroup.size > 1:
        run(writes=False)
        posted = subgroup.post(total.get())
        total.set(neutral)
        with k.loop(0, subgroup.member) as earlier:
            total.set(arithmetic.apply(combine, total.get(), posted(earlier)))
    run(writes=True)


def scatter(k: GpuKernel, assignment: Assignment, combine: str | None) -> None:
    """Every element of the destination belongs to one thread, so that repeated indices meet in order.

    Axes along which updates cannot meet get threads of their own. Along the others a few threads each look at
    every index, and take the updates that fall to them.
    """
    work = assignment.in_loop_order(list(range(len(assignment.shape))))
    destination, shape = work.destination, work.shape
    assert destination.buffer is not None
    memory, apart = k.writes(destination.buffer), axes_apart(destination, shape)
    serial = [axis for axis in range(len(shape)) if axis not in apart]
    grid = [size if axis in apart else 1 for axis, size in enumerate(shape)]
    wanted = minimum(product(shape[axis] for axis in serial) // UPDATES_PER_OWNER, MOST_OWNERS)
    owners = maximum(minimum(wanted, BUSY_THREADS // maximum(product(grid), 1)), 1)
    steps = [destination.strides[axis] for axis in serial] + [x.stride for x in destination.lookups]
    step = min((step for step in steps if step != 0), key=typical, default=1)

    with k.threads([owners, *grid]) as (owner, *indices), ExitStack() as loops:
        own_start: Index = k.offset(indices, destination.strides)
        for axis in serial:
            indices[axis] = loops.enter_context(k.loop(0, k.size(shape[axis])))
        point = ThreadPoint(k, indices)
        offset, exists = point.locate(destination)
        if owners != 1:
            place = k.index(offset - own_start) // k.size(maximum(step, 1))
            exists = (place % k.size(owners)).equals(owner) & exists
        with k.when(exists):
            value = point.value(work.value)
            memory[offset] = value if combine is None else arithmetic.apply(combine, memory[offset], value)


def axes_apart(destination: Access, shape: Shape) -> list[int]:
    """The axes whose position can be read back from an offset, like a digit, whatever the indices are."""
    digits: list[tuple[Dim, Dim, int | None]] = [
        *((stride, shape[axis], axis) for axis, stride in enumerate(destination.strides)),
        *((lookup.stride, lookup.extent, None) for lookup in destination.lookups),
    ]
    digits = sorted((digit for digit in digits if digit[0] != 0), key=lambda digit: typical(digit[0]))
    apart = []
    reach: Dim = 0  # the largest offset that the digits so far can make
    for index, (stride, extent, axis) in enumerate(digits):
        clears_lower = bounds(stride - reach)[0] > 0
        reach = reach + (extent - 1) * stride
        higher = [digit[0] for digit in digits[index + 1 :]]
        clears_higher = not higher or (
            bounds(higher[0] - reach)[0] > 0 and all(exact_quotient(x, higher[0]) is not None for x in higher)
        )
        if axis is not None and clears_lower and clears_higher:
            apart.append(axis)
    return apart
