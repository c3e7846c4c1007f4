"""Winograd convolution, channels last, with both transforms inside the one kernel.

A unit is a block of patches by a few panels of filters. It transforms the patches into scratch
memory, runs one small matmul for each point, and transforms the sums into output pixels. A transform
turns an infinity into NaN, so a result that is not finite is computed again directly.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product as grid

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, fma, least, select
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.panels import PanelReader
from stolon.codegen.cpu.matmul.tile import FLOATS, Operands, Tile
from stolon.codegen.cpu.matmul.winograd_plan import Matrix, WinogradPlan, patches_along
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.core.dims import ceil_div, maximum, minimum, product
from stolon.core.dtypes import F32, I64

BLOCK_BYTES = 1100 << 10  # of transformed patches and their sums
MOST_TILES = 10
UNIT_FILTERS = 64  # each unit transforms its patches anew, and this many filters repay that

_Patch = dict[tuple[int, ...], Reg]


def winograd(k: CpuKernel, epilogue: RowEpilogue, data: Lazy, plan: WinogradPlan) -> None:
    """`data` is [batch, *spatial, channels]."""
    unit = _Unit(k, data, plan)
    patches, width, height = product(unit.patch_grid), unit.width, plan.panels.tile.rows
    blocks = ceil_div(patches, unit.most_patches)
    block_size = minimum(ceil_div(ceil_div(patches, height), maximum(blocks, 1)) * height, unit.most_patches)
    unit_filters = -(-UNIT_FILTERS // width) * width
    k.flops = 2 * data.shape[0] * product(unit.extents) * product(plan.direct.shape)
    cost = block_size * unit.points * unit.channels * unit_filters // (2 * k.lanes)

    with k.share([blocks, -(-unit.filters // unit_filters)], cost) as (block, group):
        first, count = k.block(block, block_size, patches)
        with k.loop(0, count) as patch:
            unit.transform_input(first + patch, patch)
        start, filters = k.block(group, unit_filters, unit.filters)
        with k.loop(start, start + filters, width) as column:
            unit.multiply(column, count)
            with k.loop(0, count) as patch:
                unit.finish(epilogue, first + patch, patch, column)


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

        self.pitch = -(-self.channels // k.lanes) * k.lanes
        tiles = BLOCK_BYTES // (4 * plan.panels.tile.rows * self.points * (self.pitch + self.width))
        self.most_patches = plan.panels.tile.rows * max(1, min(tiles, MOST_TILES))
        # A line between the planes keeps a patch's points out of one cache set.
        self.patch_plane, self.sum_plane = (self.most_patches * n + 16 for n in (self.pitch, self.width))
        self.patches = k.scratch(F32, self.points * self.patch_plane)
        self.sums = k.scratch(F32, self.points * self.sum_plane)
        self.pixels = k.scratch(F32, math.prod(self.outputs) * self.width)
        self.table = k.scratch(I64, max(self.points, plan.panels.tile.table_width))
        self.zeros = k.scratch(F32, self.pitch)
        with k.loop(0, self.pitch, k.lanes) as channel:
            (self.zeros + channel).store(k.constant(0, F32, k.lanes))

    def transform_input(self, number: Reg, slot: Reg) -> None:
        k, (image, *corner) = self.k, self._corner(number)
        offsets = list(grid(*map(range, self.inputs)))
        with k.loop(0, self.points) as point:
            (self.table + point).store(self._pixel(image, corner, k.unravel(point, self.inputs)).address)

        def step(channel: Index, mask: Reg | None) -> None:
            def load(offset: tuple[int, ...]) -> Reg:
                pixel = CpuPointer.at((self.table + offsets.index(offset)).load(), F32)
                return (pixel + channel).load(k.lanes, mask)

            def store(point: tuple[int, ...], value: Reg) -> None:
                place = self.patches + (slot * self.pitch + channel)
                (place + offsets.index(point) * self.patch_plane).store(value)

            _transform([transform.before for transform in self.plan.transforms], load, store)

        k.each_vector(self.channels, step)

    def multiply(self, column: Reg, count: Index) -> None:
        k, tile = self.k, Tile(FLOATS, self.plan.panels.tile, step=1)
        height = tile.shape.rows
        tiles = (k.index(count) + (height - 1)) // height
        with k.loop(0, self.points) as point:
            weights = PanelReader(k, self.plan.panels, tile, [], self.channels, tiles)
            weights.prepare(column // self.width, point * self.channels, self.channels)
            with k.loop(0, tiles) as index:
                rows = self.patches + point * self.patch_plane + index * (height * self.pitch)
                self.table.store(
                    k.vector([4 * self.pitch * row for row in range(tile.shape.table_width)], I64)
                    + rows.address
                )
                sums = self.sums + point * self.sum_plane + index * (height * self.width)
                shared = (least(count - index * height, height), self.table.address, 1, 0, self.channels, 1)
                weights.multiply(index, Operands(*shared, 0, sums.address, 0, 0, 0))

    def finish(self, epilogue: RowEpilogue, number: Reg, slot: Reg, column: Reg) -> None:
        k, (image, *corner) = self.k, self._corner(number)
        points, pixels = (list(grid(*map(range, sizes))) for sizes in (self.inputs, self.outputs))
        poison = k.variable(k.constant(0, F32, k.lanes))
        with k.loop(0, self.width, k.lanes) as lane:

            def load(point: tuple[int, ...]) -> Reg:
                place = self.sums + (slot * self.width + lane)
                return (place + points.index(point) * self.sum_plane).load(k.lanes)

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
            for start, size, gap, extent in zip(
                corner, self.outputs, self.window.dilations, self.extents, strict=True
            ):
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
            mask, total = k.first_lanes(count - lane, k.lanes), k.variable(k.constant(0, F32, k.lanes))
            with k.loop(0, math.prod(self.window.sizes)) as tap:
                pixel = self._pixel(image, position, k.unravel(tap, self.window.sizes))
                with k.loop(0, self.channels) as channel:
                    row = k.reads(self.plan.direct.buffer) + (tap * self.channels + channel) * self.filters
                    total.set(
                        fma((row + column + lane).load(k.lanes, mask), (pixel + channel).load(), total.get())
                    )
            (results + lane).store(total.get())

    def _corner(self, number: Reg) -> list[Index]:
        """A patch's image, and its first output pixel."""
        image, *place = self.k.unravel(number, self.patch_grid)
        axes = zip(place, self.outputs, self.window.dilations, strict=True)
        return [image, *(i * m if gap == 1 else i // gap * (m * gap) + i % gap for i, m, gap in axes)]

    def _pixel(self, image: Index, position: list[Index], taps: list[Index]) -> CpuPointer:
        """The channels that a tap covers at an output position, or zeros in the padding."""
        k, data = self.k, self.data
        axes = zip(position, taps, self.window.dilations, self.window.pads, strict=True)
        point = [k.index(start + tap * gap - k.size(low)) for start, tap, gap, (low, _) in axes]
        address = k.element(data, [image, *point, 0]).address
        for index, extent in zip(point, data.shape[1:-1], strict=True):
            address = select(k.within(index, extent), address, self.zeros.address)
        return CpuPointer.at(address, F32)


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
