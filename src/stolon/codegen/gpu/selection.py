"""The kernels that sort and select. A work-group takes a whole row, so they need no order among groups."""

from collections.abc import Callable, Sequence

from stolon.codegen.builder.c import INDEX
from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Index, Reg, larger, select, smaller
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.point import ThreadPoint
from stolon.codegen.gpu.subgroups import Subgroup, SubgroupLayout
from stolon.codegen.schedule import lower_maps
from stolon.codegen.schedule.backend import Rule
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dims import Dim, Shape, ceil_div, product
from stolon.core.dtypes import BOOL, I32, I64, U64, limits
from stolon.ir.ops import resized
from stolon.ir.primitives.selection import WORD_BITS

Precedes = Callable[[Reg, Reg], Reg]  # strictly, of two elements by their numbers


def smallest(schedule: Schedule, keys: Lazy, *, k: Dim, axis: int) -> Lazy:
    keys, length = schedule.store(keys), keys.shape[axis]
    rows, result = resized(keys.shape, axis, 1), Lazy.empty(I64, resized(keys.shape, axis, k))

    def write(kernel: GpuKernel, area: Buffer) -> None:
        row, (number,) = kernel.writes(area), kernel.groups([product(rows)], kernel.largest_group)
        point = kernel.unravel(number, rows)

        def at(place: Index) -> ThreadPoint:
            return ThreadPoint(kernel, [*point[:axis], place, *point[axis + 1 :]])

        def precedes(a: Reg, b: Reg) -> Reg:
            return at(a).value(keys.term) < at(b).value(keys.term)

        order = _sorted(kernel, row + number * kernel.size(2 * length), length, k, precedes)
        with kernel.loop(kernel.thread, kernel.size(k), kernel.grain) as place:
            at(place).write(result.access, order[place])

    schedule.launch("smallest", write, Buffer(I64, 2 * product(keys.shape)))
    return result


def sort_rows(schedule: Schedule, keys: Lazy) -> Lazy:
    keys, (length, width) = schedule.store(keys), keys.shape
    result = Lazy.empty(I64, (length,))

    def write(k: GpuKernel, area: Buffer) -> None:
        def precedes(a: Reg, b: Reg) -> Reg:
            column, is_less = k.variable(0), k.variable(k.constant(False, BOOL))
            with k.repeat() as leave_if:
                leave_if(column.get() >= k.size(width))
                x, y = (ThreadPoint(k, [row, column.get()]).value(keys.term) for row in (a, b))
                is_less.set(x < y)
                leave_if(~x.equals(y))
                column.set(column.get() + 1)
            return is_less.get()

        k.groups([1], k.largest_group)
        order = _sorted(k, k.writes(area), length, length, precedes)
        with k.loop(k.thread, k.size(length), k.grain) as place:
            k.writes(result.buffer)[place] = order[place]

    schedule.launch("sort_rows", write, Buffer(I64, 2 * length))
    return result


def earlier_equal(schedule: Schedule, keys: Lazy) -> Lazy:
    """It may miss any equal row, and misses them all. The sort that follows finds them."""
    return lower_maps.iota(size=keys.shape[0])


def pack_bits(schedule: Schedule, mask: Lazy) -> Lazy:
    mask, (length,) = lower_maps.flat(schedule, mask), mask.shape
    words = Lazy.empty(I64, (ceil_div(length, WORD_BITS),))

    def write(k: GpuKernel) -> None:
        with k.threads(words.shape) as (number,):
            word, first = k.variable(k.constant(0, U64)), k.index(number) * WORD_BITS
            with k.loop(0, smaller(k.size(length) - first, WORD_BITS)) as bit:
                is_set = ThreadPoint(k, [first + bit]).value(mask.term)
                word.set(word.get() | is_set.to(U64) << bit.to(U64))
            k.writes(words.buffer)[number] = word.get().to(I64)

    schedule.launch("pack_bits", write)
    return words


def count_bits(schedule: Schedule, words: Lazy) -> Lazy:
    words, result = schedule.dense(words), Lazy.empty(I64, ())

    def write(k: GpuKernel) -> None:
        group = _whole_group(k, 1)
        total = group.total("add", _set_bits(k, words, k.thread, k.size(words.shape[0]), k.grain))
        k.writes(result.buffer).store(total, k.thread.equals(0))

    schedule.launch("count_bits", write)
    return result


def locate_bits(schedule: Schedule, words: Lazy, *, count: Dim, shape: Shape) -> Lazy:
    """Each thread has a span of the words, and starts after the bits of the earlier spans."""
    words, result = schedule.dense(words), Lazy.empty(I64, (len(shape), count))

    def write(k: GpuKernel) -> None:
        group, found = _whole_group(k, 1), k.variable(k.constant(0, I64))
        span = k.size(ceil_div(words.shape[0], k.grain))
        start, stop = k.thread * span, smaller((k.thread + 1) * span, k.size(words.shape[0]))
        counts = group.post(_set_bits(k, words, start, stop, 1))
        with k.loop(0, k.thread) as earlier:
            found.set(found.get() + counts(earlier))
        with k.loop(start, stop) as number:
            left = k.variable(k.reads(words.buffer)[number])
            with k.repeat() as leave_if:
                leave_if(left.get().equals(0))
                below = k.call("count_ones", [(left.get() - 1) & ~left.get()], I64)
                for axis, index in enumerate(k.unravel(number * WORD_BITS + below.to(INDEX), shape)):
                    ThreadPoint(k, [axis, found.get().to(INDEX)]).write(result.access, k.index(index).to(I64))
                left.set(left.get() & (left.get() - 1))
                found.set(found.get() + 1)

    schedule.launch("locate_bits", write)
    return result


def suppress_boxes(schedule: Schedule, *operands: Lazy, room: Dim) -> Lazy:
    """The threads test the best box that is left against the kept ones."""
    keys, low, high, most, overlap = map(schedule.store, operands)
    (*rows, length), result = keys.shape, Lazy.empty(I32, (*keys.shape[:2], 1 + room))

    def write(k: GpuKernel, area: Buffer) -> None:
        group = _whole_group(k, product(rows))
        image, label = k.unravel(group.row, rows)

        def key(number: Reg) -> Reg:
            return ThreadPoint(k, [image, label, number]).value(keys.term)

        def box(number: Reg) -> list[Reg]:
            return [ThreadPoint(k, [image, number, i]).value(x.term) for x in (low, high) for i in (0, 1)]

        own = k.writes(area) + group.row * k.size(2 * length)
        order = _sorted(k, own, length, length, lambda a, b: key(a) < key(b))
        wanted, threshold = (ThreadPoint(k, []).value(x.term) for x in (most, overlap))
        limit = larger(smaller(wanted, k.index(k.size(room)).to(I64)), 0).to(INDEX)
        chosen = k.writes(result.buffer) + group.row * k.size(1 + room)
        kept, tried = k.variable(0), k.variable(0)
        with k.repeat() as leave_if:
            leave_if((kept.get() >= limit) | (tried.get() >= k.size(length)))
            number, clashes = order[tried.get()].to(INDEX), k.variable(k.constant(0, I32))
            leave_if(key(number).equals(limits(keys.dtype)[1]))
            candidate = box(number)
            with k.loop(k.thread, kept.get(), k.grain) as place:
                other = box(chosen[place + 1].to(INDEX))
                clashes.set(clashes.get() | (_overlap(candidate, other) > threshold).to(I32))
            is_kept = group.total("max", clashes.get()).equals(0)
            (chosen + kept.get() + 1).store(number.to(I32), is_kept & k.thread.equals(0))
            kept.set(kept.get() + is_kept.to(INDEX))
            tried.set(tried.get() + 1)
            k.barrier(for_buffers=True)
        chosen.store(kept.get().to(I32), k.thread.equals(0))

    schedule.launch("suppress_boxes", write, Buffer(I64, 2 * product(keys.shape)))
    return result


def list_boxes(schedule: Schedule, kept: Lazy, *, count: Dim) -> Lazy:
    kept, result = schedule.dense(kept), Lazy.empty(I64, (count, 3))

    def write(k: GpuKernel) -> None:
        lists, pitch = k.reads(kept.buffer), k.size(kept.shape[2])
        with k.threads([product(kept.shape[:2])]) as (row,):
            start = k.variable(0)
            with k.loop(0, row) as earlier:
                start.set(start.get() + lists[earlier * pitch].to(INDEX))
            with k.loop(0, lists[row * pitch].to(INDEX)) as place:
                fields = *k.unravel(row, kept.shape[:2]), lists[row * pitch + place + 1]
                for column, field in enumerate(fields):
                    k.writes(result.buffer)[(start.get() + place) * 3 + column] = k.index(field).to(I64)

    schedule.launch("list_boxes", write)
    return result


def _sorted(k: GpuKernel, area: Pointer, length: Dim, count: Dim, precedes: Precedes) -> Pointer:
    """The numbers of the first `count` elements, by a stable merge sort. `area` has twice the `length`.

    An element finds its place by a search in the neighbouring run, so all of them move at once. Of each run,
    only the first `count` are kept.
    """
    size, most, width, source = k.index(k.size(length)), k.size(count), k.variable(1), k.variable(0)
    with k.loop(k.thread, size, k.grain) as place:
        area[place] = place.to(I64)
    with k.repeat() as leave_if:
        k.barrier(for_buffers=True)
        leave_if(width.get() >= size)
        old, new, kept = area + source.get(), area + (size - source.get()), smaller(width.get(), most)
        with k.loop(k.thread, (size + width.get() - 1) // width.get() * kept, k.grain) as item:
            run, rank = item // kept, item % kept
            with k.when(run * width.get() + rank < size):
                own, is_later = old[run * width.get() + rank].to(INDEX), (run & 1).equals(1)
                start = (run ^ 1) * width.get()
                low, high = k.variable(0), k.variable(larger(smaller(size - start, kept), 0))
                with k.repeat() as found_if:
                    found_if(low.get() >= high.get())
                    middle = (low.get() + high.get()) >> 1
                    other = old[start + middle].to(INDEX)
                    # Ties go to the earlier run.
                    is_ahead = precedes(select(is_later, own, other), select(is_later, other, own)) ^ is_later
                    low.set(select(is_ahead, middle + 1, low.get()))
                    high.set(select(is_ahead, high.get(), middle))
                new[(run & -2) * width.get() + rank + low.get()] = own.to(I64)
        width.set(width.get() * 2)
        source.set(size - source.get())
    return area + source.get()


def _whole_group(k: GpuKernel, rows: Dim) -> Subgroup:
    return Subgroup(k, SubgroupLayout(rows, k.largest_group, 1, along_rows=True))


def _set_bits(k: GpuKernel, words: Lazy, start: Index, stop: Index, step: Index) -> Reg:
    total = k.variable(k.constant(0, I64))
    with k.loop(start, stop, step) as number:
        total.set(total.get() + k.call("count_ones", [k.reads(words.buffer)[number]], I64))
    return total.get()


def _overlap(a: Sequence[Reg], b: Sequence[Reg]) -> Reg:
    """The intersection over the union of two boxes, each given by its two corners."""
    height, width = (larger(smaller(a[i + 2], b[i + 2]) - larger(a[i], b[i]), 0.0) for i in (0, 1))
    first, second = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
    return height * width / (second + first - height * width)


RULES: dict[str, Rule] = {
    "smallest": smallest,
    "sort_rows": sort_rows,
    "earlier_equal": earlier_equal,
    "pack_bits": pack_bits,
    "count_bits": count_bits,
    "locate_bits": locate_bits,
    "suppress_boxes": suppress_boxes,
    "list_boxes": list_boxes,
}
