"""The register tile under every matmul: a few rows by a few vectors of columns.

Each step broadcasts one element of each row and multiplies it into one row of a packed panel. Rows are
given by address, once for each tap of a window, so the same code serves dot, convolution and attention.
It is a function of its own, compiled once however many layers call it.

An addition rounds at the size of the total so far, so floats are summed in short runs, which are then added
up in memory. Where the runs end depends on the depth alone, never on the number of rows or of threads.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from stolon.codegen.builder.llvm import CpuPointer, LlvmFunction, type_name
from stolon.codegen.builder.values import Index, Reg, Variable, least, select
from stolon.codegen.cpu.kernel import CACHE_LINE, CpuKernel
from stolon.codegen.formats.format import TileShape, WeightFormat
from stolon.core.dtypes import F32, I64, U8, is_float

FLOATS = WeightFormat(F32, F32)
LONGEST_RUN = 128  # steps; half as many cost a large matmul 3% of its speed
UNROLL = 4
SHORT = 4  # rows that are left over take one or two tiles of at most this height
STEPS_AHEAD, ROWS_AHEAD = 5, 32
ADDRESSES = 8  # of rows are computed at once, so a table needs room for that many more

Sums: TypeAlias = list[list[Variable]]  # by row and by vector


class Operands(NamedTuple):
    rows: Index  # any number, which tiles take in turn
    table: Index  # the address of [taps][table_pitch] addresses of rows
    depth: Index  # how many elements to take from each
    panel: Index = 0  # the address of [taps][depth][width]
    sums: Index = 0  # the address of [rows][width]
    resume: Index = 0  # non-zero to add to the sums, zero to replace them
    start: Index = 0  # the first element to take
    step: Index = 1  # the distance between elements
    taps: Index = 1  # several must make no more than one run
    table_pitch: Index = 0
    ahead: Index = 0  # an address to prefetch from while computing
    pace: Index = 0  # the bytes by which that moves at each step of each tile
    padding: Index = 0  # the address of the row of zeros


@dataclass(frozen=True)
class Tile:
    format: WeightFormat
    shape: TileShape
    step: int | None  # if it is known when compiling
    depth: int | None = None  # a short depth is unrolled whole
    streams: bool = True  # whether the panel comes from memory, so that the next is worth prefetching
    prefetch_gap: int | None = None  # if given, one prefetch a step, in turn from UNROLL runs this far apart
    pitch: int | None = None  # between the panel's rows, if it is read where it lies
    crosswise: bool = False  # whether the rows are neighbours in memory, as a transposed matrix's are
    sums_pitch: int | None = None  # between the rows of the sums, if those are part of a wider matrix
    fold: int = 1  # the neighbouring elements of a row that one step takes
    skips: bool = False  # whether a tap is left out where it finds only padding

    def call(self, k: CpuKernel, operands: Operands) -> None:
        name = "_".join(map(str, ("tile", self.format, *self.shape, *list(vars(self).values())[2:])))
        k.call_helper(name, operands, self._define)

    def _define(self, f: LlvmFunction) -> None:
        given, tallest = Operands(*f.parameters), self.shape.rows
        depth, ahead, done = f.index(self.depth or given.depth), f.variable(given.ahead), f.variable(0)
        run = _run_length(f, depth) if is_float(self.format.dtype) and not self.depth else depth
        with f.repeat() as finish_if:  # once at least, since a depth of 0 gives zeros
            first, top = done.get(), f.variable(0)
            with f.repeat() as leave_if:
                leave_if((rest := given.rows - top.get()) <= 0)
                height = select(rest >= tallest, tallest, select(rest > SHORT, least(rest >> 1, SHORT), rest))
                for rows in (tallest, *range(min(SHORT, tallest - 1), 0, -1)):
                    with f.when(height.equals(rows)):
                        sums = self._multiply(f, top.get(), rows, first, least(depth - first, run), ahead)
                        self._save(f, top.get(), sums, first | given.resume)
                top.set(top.get() + height)
            done.set(first + run)
            finish_if(done.get() >= depth)

    def _multiply(
        self, f: LlvmFunction, top: Reg, rows: int, first: Reg, steps: Index, ahead: Variable
    ) -> Sums:
        given, format, (tallest, vectors, lanes) = Operands(*f.parameters), self.format, self.shape
        zero, summed_rows = f.constant(0, format.dtype, lanes), rows + -rows % format.rows_at_once
        sums = [[f.variable(zero) for _ in range(vectors)] for _ in range(summed_rows)]
        step, length = given.step if self.step is None else self.step, format.row_length(self.shape.width)
        pitch, lines = self.pitch or length, -(-length * format.stored.itemsize // CACHE_LINE)
        prefetches = 1 if self.prefetch_gap else lines if rows < tallest else -(-lines // 2)
        level = 1 if rows <= 2 else 2  # so few rows are a stream, and need each line soon
        with f.loop(0, given.taps) as tap, ExitStack() as needed:
            table = CpuPointer.at(f.index(given.table), I64) + (tap * given.table_pitch + top)
            if self.skips:
                needed.enter_context(f.when((~table.load(rows).equals(given.padding)).any()))
            skipped = (first + given.start) * step
            left = [CpuPointer.at(table[row], format.step_dtype) + skipped for row in range(rows)]
            left = [left[0] + row for row in range(rows)] if self.crosswise else left
            panel = CpuPointer.at(f.index(given.panel), format.stored) + (tap * given.depth + first) * pitch

            def advance(at: Index, count: int) -> None:
                by_lane = not f.target.is_x86 and self.step == self.fold == 1
                run = min(format.steps_held, self.shape.lanes) if by_lane and count % UNROLL == 0 else 1
                for position in range(count):
                    if self.streams:
                        line = CpuPointer.at(ahead.get(), U8) + position % UNROLL * (self.prefetch_gap or 0)
                        for number in range(prefetches):
                            (line + given.pace // prefetches * number).prefetch(level)
                        ahead.set(ahead.get() + given.pace)
                    if self.crosswise:
                        _prefetch_crosswise(left[0], tallest, at + position, step, far=position % 2 == 0)
                    across = panel + at * pitch + position * pitch
                    places = (x + (at + position) * step for x in left)
                    if f.target.is_x86 or self.fold > 1:
                        self._add_broadcasts(f, places, across, sums)
                        continue
                    if position % run == 0:
                        held = [place.load(run) for place in places]
                    self._add_lanes(f, held, position % run, across, sums)

            if self.depth:
                advance(0, self.depth)
            else:
                unrolled = steps & -UNROLL if rows == tallest else 0
                if rows == tallest:
                    with f.loop(0, unrolled, UNROLL) as at:
                        advance(at, UNROLL)
                with f.loop(unrolled, steps) as at:
                    advance(at, 1)
        if format.rows_at_once == 2:
            _squares_to_rows(sums)
        return sums[:rows]

    def _add_broadcasts(
        self, f: LlvmFunction, left: Iterable[CpuPointer], across: CpuPointer, sums: Sums
    ) -> None:
        _, vectors, lanes = self.shape
        repeated = [lane % self.fold for lane in range(lanes)]
        right = [self.format.load(across, vector * lanes, lanes) for vector in range(vectors)]
        for place, totals in zip(left, sums, strict=True):
            element = place.load(self.fold)
            element = element.shuffle(repeated) if self.fold > 1 else element.splat(lanes)
            for weights, total in zip(right, totals, strict=True):
                total.set(pinned(f, self.format.multiply_add(element, weights, total.get())))

    def _add_lanes(self, f: LlvmFunction, held: list[Reg], lane: int, across: CpuPointer, sums: Sums) -> None:
        """Arm multiplies by one lane of a register, so the rows stay in registers for several steps.

        Of a pair of rows, the upper's sums have each vector's first two columns, and the lower's the rest.
        """
        together = self.format.rows_at_once
        held, columns = [x.splat(2) if x.lanes == 1 else x for x in held], self.shape.lanes // together
        if together == 1:
            left = [x.shuffle([lane] * columns) for x in held]
        else:
            pairs = zip(held[::2], [*held[1::2], held[-1]], strict=False)
            left = [upper.shuffle([lane, 2 + lane], lower) for upper, lower in pairs]
        for number in range(self.shape.vectors * together):
            weights = self.format.load(across, number * columns, columns)
            for element, totals in zip(left, sums[number % together :: together], strict=True):
                total = totals[number // together]
                total.set(pinned(f, self.format.multiply_add(element, weights, total.get())))

    def _save(self, f: LlvmFunction, top: Reg, sums: Sums, resume: Reg) -> None:
        lanes, pitch = self.shape.lanes, self.sums_pitch or self.shape.width
        out = CpuPointer.at(f.index(Operands(*f.parameters).sums), self.format.dtype) + top * pitch
        cells = [(out + (i * pitch + j * lanes), x) for i, row in enumerate(sums) for j, x in enumerate(row)]
        with f.when(~resume.equals(0)):
            for place, total in cells:
                total.set(total.get() + place.load(lanes))
        for place, total in cells:
            place.store(total.get())


def list_rows(k: CpuKernel, table: CpuPointer, first: CpuPointer, gap: Index, rows: Index) -> None:
    """Fill a table with the addresses of rows that start `gap` elements apart."""
    size = first.dtype.itemsize
    addresses = k.variable(k.vector(range(ADDRESSES), I64) * (gap * size) + first.address)
    with k.loop(0, rows, ADDRESSES) as row:
        table[row] = addresses.get()
        addresses.set(addresses.get() + gap * (size * ADDRESSES))


def _squares_to_rows(sums: Sums) -> None:
    for upper, lower in zip(sums[::2], sums[1::2], strict=True):
        for first, second in zip(upper, lower, strict=True):
            a, b = first.get(), second.get()
            first.set(a.shuffle([0, 1, 4, 5], b))
            second.set(a.shuffle([2, 3, 6, 7], b))


def _run_length(f: LlvmFunction, depth: Reg) -> Reg:
    """Cuts `depth` into the fewest runs, and about equal ones, since those err least."""
    length = f.variable(LONGEST_RUN)
    with f.when(depth > LONGEST_RUN):
        runs = (depth + (LONGEST_RUN - 1)) // LONGEST_RUN
        length.set(((depth - 1) // runs + UNROLL) & -UNROLL)
    return length.get()


def _prefetch_crosswise(row: CpuPointer, rows: int, position: Index, step: Index, *, far: bool) -> None:
    """No hardware prefetcher follows so long a stride: fetch for this tile soon, and for later ones too.

    Tiles that start in the two halves of a cache line take the even and the odd steps, which halves the rate.
    """
    (row + (position + STEPS_AHEAD) * step + rows // 2).prefetch(1)
    if far:
        half = (row.address // (CACHE_LINE // 2)) & 1
        (row + (position + half) * step + ROWS_AHEAD).prefetch()


def pinned(f: LlvmFunction, value: Reg) -> Reg:
    """Holds an instruction in its place. LLVM would hoist the next steps' loads, and run out of registers."""
    kind = "w" if not f.target.is_x86 else "v" if f.target.registers == 32 else "x"
    result = type_name(value.dtype, value.lanes)
    return f.emit(f'call {result} asm sideeffect "", "={kind},0"({value})', value.dtype, value.lanes)
