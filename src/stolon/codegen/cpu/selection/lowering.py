"""Chooses the kernels of the selecting primitives, and their memory. Keys and masks are computed in them."""

from collections.abc import Callable

from stolon.codegen.cpu.selection import bits, ranking, suppression
from stolon.codegen.cpu.selection.sorting import WorkAreas, run_words
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.schedule.backend import Rule
from stolon.codegen.schedule.lower_maps import flat
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dims import Dim, Shape, ceil_div, maximum, minimum, product
from stolon.core.dtypes import I32, I64
from stolon.ir.primitives.selection import WORD_BITS

MOST_INSERTED = 8  # the best keys of a row that registers hold
LONGEST_GATHERED = 128  # a longer row is quicker to read along than across, if it is contiguous
FEWEST_ROWS = 4  # that are worth a vector


def smallest(schedule: Schedule, keys: Lazy, *, k: Dim, axis: int) -> Lazy:
    before, length, after = keys.shape[:axis], keys.shape[axis], keys.shape[axis + 1 :]
    outer, inner = product(before), product(after)
    result, order = Lazy.empty(I64, (*before, k, *after)), (2, 0, 1) if inner == 1 else (0, 2, 1)
    keys = schedule.reshape(flat(schedule, keys), (outer, length, inner)).transpose(order)
    places, (groups, rows, _) = Lazy.dense(result.buffer, (outer, k, inner)).transpose(order), keys.shape
    inserts: Dim = 0  # or 1. Where only a run's sizes tell, both kernels are launched, and one has no work
    if isinstance(k, int) and 0 < k <= MOST_INSERTED:
        inserts = _at_most(FEWEST_ROWS, rows) * (_at_most(length, LONGEST_GATHERED) if inner == 1 else 1)
    if inserts != 0:
        schedule.launch("smallest", ranking.smallest_by_insertion, keys, places, groups * inserts)
    if inserts != 1:
        words = run_words(keys.dtype, k) * (2 + _at_most(k + 1, length))
        areas = WorkAreas.for_rows(groups * rows * (1 - inserts) * minimum(k, 1), words)
        schedule.launch("smallest", ranking.smallest_by_merging, keys, places, areas)
    return result


def sort_rows(schedule: Schedule, keys: Lazy) -> Lazy:
    spare = Buffer(I64, keys.shape[0])
    return _integers(schedule, ranking.sort_rows, schedule.store(keys), keys.shape[:1], spare)


def earlier_equal(schedule: Schedule, keys: Lazy) -> Lazy:
    return _integers(schedule, ranking.earlier_equal, schedule.store(keys), keys.shape[:1])


def pack_bits(schedule: Schedule, mask: Lazy) -> Lazy:
    return _integers(schedule, bits.pack_bits, flat(schedule, mask), (ceil_div(mask.shape[0], WORD_BITS),))


def count_bits(schedule: Schedule, words: Lazy) -> Lazy:
    return _integers(schedule, bits.count_bits, schedule.store(words), ())


def locate_bits(schedule: Schedule, words: Lazy, *, count: Dim, shape: Shape) -> Lazy:
    return _integers(schedule, bits.locate_bits, schedule.store(words), (len(shape), count), shape)


def suppress_boxes(schedule: Schedule, *operands: Lazy, room: Dim) -> Lazy:
    keys, *others = (flat(schedule, x) for x in operands)
    result = Lazy.empty(I32, (*keys.shape[:2], 1 + room))
    areas = WorkAreas.for_rows(product(keys.shape[:2]), suppression.area_words(keys, room))
    schedule.launch("suppress_boxes", suppression.suppress_boxes, keys, *others, result, areas)
    return result


def list_boxes(schedule: Schedule, kept: Lazy, *, count: Dim) -> Lazy:
    return _integers(schedule, suppression.list_boxes, schedule.dense(kept), (count, 3))


def _integers(schedule: Schedule, kernel: Callable[..., None], x: Lazy, shape: Shape, *rest: object) -> Lazy:
    """The int64 result of a kernel, whose family has its name."""
    result = Lazy.empty(I64, shape)
    schedule.launch(kernel.__name__, kernel, x, result, *rest)
    return result


def _at_most(a: Dim, b: Dim) -> Dim:
    """1 or 0."""
    return minimum(maximum(b - a + 1, 0), 1)


RULES: dict[str, Rule] = {
    rule.__name__: rule
    for rule in (
        smallest,
        sort_rows,
        earlier_equal,
        pack_bits,
        count_bits,
        locate_bits,
        suppress_boxes,
        list_boxes,
    )
}
