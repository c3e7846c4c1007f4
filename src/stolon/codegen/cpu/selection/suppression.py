"""Non-maximum suppression. The best box that is left is tested against a vector of kept ones at a time."""

from collections.abc import Sequence

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Reg, larger, smaller
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.cpu.selection.sorting import BLOCK, WorkAreas, find_smallest, run_words
from stolon.codegen.expressions.lazy import Lazy
from stolon.core.dims import Dim, ceil_div, minimum
from stolon.core.dtypes import BOOL, I32, I64

FIELDS = 5  # of a kept box: its two corners, and its area
# So many candidates are sorted for each box that is wanted, and so many times more if they run out.
CANDIDATES = 8


def area_words(keys: Lazy, room: Dim) -> Dim:
    return 3 * run_words(keys.dtype, keys.shape[-1]) + FIELDS * ceil_div(room, BLOCK) * BLOCK


def suppress_boxes(
    k: CpuKernel, keys: Lazy, low: Lazy, high: Lazy, most: Lazy, overlap: Lazy, result: Lazy, areas: WorkAreas
) -> None:
    (*rows, length), room = keys.shape, result.shape[-1] - 1
    with areas.share(k, rows, length + 64 * room) as (row, area):
        limit, threshold = (VectorPoint(k, [], 1).value(x.term) for x in (most, overlap))
        pitch, limit = k.size(run_words(keys.dtype, length)), larger(smaller(limit, k.size(room)), 0)
        chosen = k.writes(result.buffer) + k.ravel(row, result.shape)
        boxes = (area + pitch * 3).view(low.dtype)
        kept, tried, wanted = k.variable(0), k.variable(0), k.variable(limit)
        with k.repeat() as finish_if:
            finish_if((kept.get() >= limit) | (tried.get() >= k.size(length)))
            wanted.set(smaller(wanted.get() * CANDIDATES, k.size(length)))
            best, count = find_smallest(k, keys, row, wanted.get(), area, pitch, omit_largest=True)
            with k.repeat() as leave_if:
                leave_if((kept.get() >= limit) | (tried.get() >= count))
                number = best.position(tried.get())
                box = [
                    VectorPoint(k, [row[0], number, i], 1).value(x.term) for x in (low, high) for i in (0, 1)
                ]
                box.append((box[2] - box[0]) * (box[3] - box[1]))
                with k.when(~_clashes(k, box, boxes, kept.get(), threshold)):
                    _keep(k, box, boxes, kept.get())
                    kept.set(kept.get() + 1)
                    chosen[kept.get()] = number.to(I32)
                tried.set(tried.get() + 1)
            finish_if(count < wanted.get())
        chosen[0] = kept.get().to(I32)


def list_boxes(k: CpuKernel, kept: Lazy, result: Lazy) -> None:
    with k.share([minimum(result.shape[0], 1)], 1):
        listed, rows = k.variable(0), k.writes(result.buffer)
        with k.loop(0, k.size(kept.shape[0])) as image, k.loop(0, k.size(kept.shape[1])) as label:
            chosen = k.element(kept, [image, label, 0])
            with k.loop(0, chosen[0].to(I64)) as place:
                for column, value in enumerate([image, label, chosen[place + 1].to(I64)]):
                    rows[listed.get() * 3 + column] = value
                listed.set(listed.get() + 1)


def _keep(k: CpuKernel, box: Sequence[Reg], boxes: CpuPointer, count: Reg) -> None:
    """Boxes lie in groups, with a vector for each field. A group's first box stands in for those to come."""
    lane = count & (k.lanes - 1)
    for field, value in enumerate(box):
        group = boxes + ((count - lane) * FIELDS + field * k.lanes)
        with k.when(lane.equals(0)):
            group.store(value.splat(k.lanes))
        group[lane] = value


def _clashes(k: CpuKernel, box: Sequence[Reg], boxes: CpuPointer, count: Reg, threshold: Reg) -> Reg:
    """Whether its intersection over union with a kept box is above the threshold."""
    first, clashes = k.variable(0), k.variable(k.constant(False, BOOL))
    with k.repeat() as leave_if:
        leave_if((first.get() >= count) | clashes.get())
        other = [(boxes + (first.get() * FIELDS + field * k.lanes)).load(k.lanes) for field in range(FIELDS)]
        height, width = (smaller(other[i + 2], box[i + 2]) - larger(other[i], box[i]) for i in (0, 1))
        shared = larger(height, 0.0) * larger(width, 0.0)
        clashes.set((shared / (other[4] + box[4] - shared) > threshold).any())
        first.set(first.get() + k.lanes)
    return clashes.get()
