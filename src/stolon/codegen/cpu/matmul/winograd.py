"""Winograd convolution, channels last, with both transforms inside the one kernel.

A unit is a block of patches by a few panels of filters. It transforms the patches into scratch
memory, runs one small matmul for each point, and transforms the sums into output pixels. A transform
turns an infinity into NaN, so a result that is not finite is computed again directly.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product as grid

from stolon.backends.cpu.abi import THREADS
from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, fma, least, select
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.lookahead import Lookahead, Upcoming
from stolon.codegen.cpu.matmul.panels import PanelReader
from stolon.codegen.cpu.matmul.tile import ADDRESSES, FLOATS, Operands, Tile, list_rows
from stolon.codegen.cpu.matmul.winograd_plan import CACHED_BYTES, Matrix, WinogradPlan, patches_along
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.core.dims import ceil_div, maximum, minimum, product
from stolon.core.dtypes import F32, I64

_Patch = dict[tuple[int, ...], Reg]


def winograd(k: CpuKernel, epilogue: RowEpilogue, data: Lazy, plan: WinogradPlan) -> None:
    """`data` is [batch, *spatial, channels]."""
    unit = _Unit(k, data, plan)
    k.flops = 2 * data.shape[0] * product(unit.extents) * product(plan.direct.shape)
    with _units(k, epilogue, unit) as (first, count, leftmost, panels):
        next_block = unit.next_block(first, count)
        with k.loop(0, panels, plan.span) as done:
            start, spanned = leftmost + done, least(panels - done, plan.span) if plan.span > 1 else 1
            upcoming = next_block.part(done, panels) if next_block else None
            with k.loop(0, unit.channels, plan.chunk) as channel:
                with k.when(done.equals(0) | (plan.chunk < unit.channels)), k.loop(0, count) as patch:
                    unit.transform_input(first + patch, patch, channel)
                with k.loop(0, spanned) as panel:
                    unit.multiply(start + panel, channel, count, unit.sums_of(panel), upcoming)
            with k.loop(0, spanned) as panel, k.loop(0, count) as patch:
                sums = unit.sums_of(panel) + patch * unit.width
                unit.finish(epilogue, first + patch, sums, (start + panel) * unit.width)


@contextmanager
def _units(k: CpuKernel, epilogue: RowEpilogue, unit: "_Unit") -> Iterator[tuple[Index, Index, Index, Index]]:
    """Each one's first patch and number of patches, and the same of its panels."""
    plan, patches, panels = unit.plan, product(unit.patch_grid), typical(unit.plan.panels.count)
    if epilogue.band:
        first, count = unit.patches_of(*epilogue.band)
        with k.loop(0, count, plan.most_patches) as done:
            yield first + done, least(count - done, plan.most_patches), 0, panels
        return
    height, needed = plan.panels.tile.rows, ceil_div(patches, plan.most_patches)
    # Threads divide the panels before they cut blocks short, since each block reads all its weights.
    wanted = ceil_div(2 * THREADS, maximum(needed, 1))
    if plan.chunk < unit.channels:  # then each span transforms the patches for itself anyway
        wanted = maximum(ceil_div(panels, plan.span), ceil_div(THREADS, maximum(needed, 1)))
    strips = minimum(wanted, panels)
    sharing = maximum(THREADS // strips, 1)
    blocks = minimum(ceil_div(needed, sharing) * sharing, ceil_div(patches, height))
    cost = patches // maximum(blocks, 1) * unit.points * unit.channels * unit.width // (2 * k.lanes)
    with k.share([blocks, strips], cost) as (block, strip):
        yield *k.even_block(block, blocks, patches, height), *k.even_block(strip, strips, panels)


class _Unit:
    def __init__(self, k: CpuKernel, data: Lazy, plan: WinogradPlan) -> None:
        self.k, self.data, self.plan, self.window = k, data, plan, plan.window
        _, self.channels, self.filters = map(typical, plan.direct.shape)
        self.inputs = [len(transform.before) for transform in plan.transforms]
        self.outputs = [len(transform.after) for transform in plan.transforms]
        self.points, self.width = math.prod(self.inputs), plan.panels.tile.width
        self.extents = self.window.positions(data.shape[1:-1])
        along = map(patches_along, self.extents, self.outputs, self.window.dilations)
        self.patch_grid = [data.shape[0], *along]

        self.pitch = -(-plan.chunk // k.lanes) * k.lanes
        # A line between the planes keeps a patch's points out of one cache set.
        self.patch_plane, self.sum_plane = (plan.most_patches * n + 16 for n in (self.pitch, self.width))
        self.patches = k.scratch(F32, self.points * self.patch_plane)
        self.sums = k.scratch(F32, plan.span * self.points * self.sum_plane)
        self.pixels = k.scratch(F32, math.prod(self.outputs) * self.width)
        self.table = k.scratch(I64, max(self.points, plan.most_patches) + ADDRESSES)
        self.zeros = k.scratch(F32, self.channels + k.lanes)
        k.clear(self.zeros, self.channels)

    def patches_of(self, row: Reg, count: Reg) -> tuple[Reg, Reg]:
        """The first and the number of those that make some whole lines of one image."""
        k, (_, down, *others), gap = self.k, self.patch_grid, self.window.dilations[0]
        line, across, run = k.size(product(self.extents[1:])), k.size(product(others)), self.plan.lines
        image, top = k.unravel(row // line, [self.data.shape[0], self.extents[0]])
        first = k.index(top // run * gap + image * k.size(down))
        return first * across, (count // line + (run - 1)) // run * gap * across

    def transform_input(self, number: Reg, slot: Reg, first_channel: Reg) -> None:
        k, (image, *corner) = self.k, self._corner(number)
        offsets = list(grid(*map(range, self.inputs)))
        *outer, across = self.inputs
        with k.loop(0, math.prod(outer)) as line:  # lanes past its end are overwritten by the next
            taps = [*k.unravel(line, outer), k.vector(range(ADDRESSES), I64)]
            self.table[line * across] = self._address(image, corner, taps)

        def step(channel: Index, mask: Reg | None) -> None:
            def load(offset: tuple[int, ...]) -> Reg:
                pixel = CpuPointer.at((self.table + offsets.index(offset)).load(), F32)
                return (pixel + (first_channel + channel)).load(k.lanes, mask)

            def store(point: tuple[int, ...], value: Reg) -> None:
                place = self.patches + (slot * self.pitch + channel)
                (place + offsets.index(point) * self.patch_plane).store(value)

            _transform([transform.before for transform in self.plan.transforms], load, store)

        k.each_vector(self.plan.chunk, step)

    def next_block(self, first: Index, count: Index) -> Upcoming | None:
        """Weights that stay in the cache leave the tiles free to prefetch the input."""
        if self.plan.panels.nbytes > CACHED_BYTES or self.plan.chunk < self.channels:
            return None
        lookahead = Lookahead(self.data, product(self.patch_grid), self.window, self.outputs[0])
        return lookahead.share(self.k, first + count, count)

    def sums_of(self, panel: Reg) -> CpuPointer:
        """Those of one of a span's panels, as [points][patches][width]."""
        return self.sums + panel * (self.points * self.sum_plane)

    def multiply(
        self, panel: Reg, channel: Reg, count: Index, sums: CpuPointer, upcoming: Upcoming | None
    ) -> None:
        k, tile = self.k, Tile(FLOATS, self.plan.panels.tile, step=1)
        height, chunk = tile.shape.rows, self.plan.chunk
        tiles = (k.index(count) + (height - 1)) // height
        with k.loop(0, self.points) as point:
            weights = PanelReader(k, self.plan.panels, tile, [], chunk, tiles)
            weights.prepare(panel, channel * self.points + point * chunk, chunk)
            list_rows(k, self.table, self.patches + point * self.patch_plane, self.pitch, count)
            plane = sums + point * self.sum_plane
            operands = Operands(count, self.table.address, chunk, sums=plane.address, resume=channel)
            weights.multiply(0, operands, upcoming.part(point, self.points) if upcoming else None)

    def finish(self, epilogue: RowEpilogue, number: Reg, sums: CpuPointer, column: Reg) -> None:
        k, (image, *corner) = self.k, self._corner(number)
        points, pixels = (list(grid(*map(range, sizes))) for sizes in (self.inputs, self.outputs))
        poison = k.variable(k.floats(0))
        with k.loop(0, self.width, k.lanes) as lane:

            def load(point: tuple[int, ...]) -> Reg:
                return (sums + lane + points.index(point) * self.sum_plane).load(k.lanes)

            def store(pixel: tuple[int, ...], value: Reg) -> None:
                (self.pixels + lane + pixels.index(pixel) * self.width).store(value)
                poison.set(poison.get() + value)

            _transform([transform.after for transform in self.plan.transforms], load, store)
        count = self.width if self.filters % self.width == 0 else least(self.filters - column, self.width)
        spoiled = (poison.get() * 0.0).is_nan().any()
        with ExitStack() as loops:
            pixel: Index = 0
            row: Index = image
            position: list[Index] = []
            axes = zip(corner, self.outputs, self.window.dilations, self.extents, strict=True)
            for start, size, gap, extent in axes:
                step = loops.enter_context(k.loop(0, size))
                position.append(start + step * gap)
                loops.enter_context(k.when(k.index(position[-1]) < k.size(extent)))
                pixel, row = pixel * size + step, row * k.size(extent) + position[-1]
            results = self.pixels + pixel * self.width
            with k.when(spoiled):
                self._directly(image, position, column, count, results)
            epilogue.write(k, row, column, count, results, self.filters % k.lanes == 0)

    def _directly(
        self, image: Index, position: list[Index], column: Reg, count: Index, results: CpuPointer
    ) -> None:
        k = self.k
        with k.loop(0, count, k.lanes) as lane:
            mask, total = k.first_lanes(count - lane, k.lanes), k.variable(k.floats(0))
            with k.loop(0, math.prod(self.window.sizes)) as tap:
                pixel = CpuPointer.at(self._address(image, position, k.unravel(tap, self.window.sizes)), F32)
                with k.loop(0, self.channels) as channel:
                    row = k.reads(self.plan.direct.buffer) + (tap * self.channels + channel) * self.filters
                    weights = (row + column + lane).load(k.lanes, mask)
                    total.set(fma(weights, pixel[channel], total.get()))
            (results + lane).store(total.get())

    def _corner(self, number: Reg) -> list[Index]:
        """A patch's image, and its first output pixel."""
        image, *place = self.k.unravel(number, self.patch_grid)
        axes = zip(place, self.outputs, self.window.dilations, strict=True)
        return [image, *(i * m if gap == 1 else i // gap * (m * gap) + i % gap for i, m, gap in axes)]

    def _address(self, image: Index, position: list[Index], taps: list[Index]) -> Reg:
        """Of the channels that a tap covers at an output position, or zeros in the padding."""
        k, data = self.k, self.data
        axes = zip(position, taps, self.window.dilations, self.window.pads, strict=True)
        point = [k.index(start + tap * gap - k.size(low)) for start, tap, gap, (low, _) in axes]
        address = k.element(data, [0] * len(data.shape)).address
        address += k.offset([image, *point, 0], data.access.strides) * F32.itemsize
        for index, extent in zip(point, data.shape[1:-1], strict=True):
            address = select(k.within(index, extent), address, self.zeros.address)
        return address


def _transform(
    matrices: list[Matrix],
    load: Callable[[tuple[int, ...]], Reg],
    store: Callable[[tuple[int, ...], Reg], None],
) -> None:
    """Apply a matrix along each axis in turn, a line at a time, which keeps few values live."""
    patch: _Patch = {}
    sizes = [len(matrix[0]) for matrix in matrices]
    for axis, matrix in enumerate(matrices):
        result: _Patch = {}
        for rest in grid(*map(range, sizes[:axis] + sizes[axis + 1 :])):
            places = [(*rest[:axis], i, *rest[axis:]) for i in range(max(len(matrix), sizes[axis]))]
            line = [patch[place] if axis else load(place) for place in places[: sizes[axis]]]
            for place, value in zip(places, _combinations(matrix, line), strict=False):
                result[place] = value
                if axis == len(matrices) - 1:
                    store(place, value)
        patch, sizes[axis] = result, len(matrix)


def _combinations(matrix: Matrix, line: list[Reg]) -> list[Reg]:
    """matrix @ line. The points come as x and -x, so sums and differences of neighbours are shared."""
    if len(matrix) == len(line):  # rows pair up: even terms plus or minus odd ones
        pairs = [[_dot(row[start::2], line[start::2]) for start in (0, 1)] for row in matrix[1:-1:2]]
        middle = [value for even, odd in pairs for value in (even + odd, even - odd)]
        return [_dot(matrix[0], line), *middle, _dot(matrix[-1], line)][: len(line)]
    pairs = [[a + b, a - b] for a, b in zip(line[1:-1:2], line[2::2], strict=True)]
    return [
        _dot([row[0], *row[1:-1:2], row[-1]], [line[0], *(pair[power % 2] for pair in pairs), line[-1]])
        for power, row in enumerate(matrix)
    ]


def _dot(factors: list[float], values: list[Reg]) -> Reg:
    terms = sorted(((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = total + value if factor == 1 else fma(value, factor, total)
    return total
