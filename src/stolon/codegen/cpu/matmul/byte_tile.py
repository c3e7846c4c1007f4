"""Multiplies packed levels by activations that are rounded to bytes, a block of the depth at a time.

Each block of a row has a scale of its own. Its sum of products is exact in int32, and is then scaled and
added to a float32 total. A rounded block is stored as its bytes, its scale, and a term for the zero point.
"""

import math
from dataclasses import dataclass
from itertools import chain

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.arithmetic import across_lanes
from stolon.codegen.builder.llvm import CpuPointer, LlvmFunction
from stolon.codegen.builder.values import Index, Reg, fma, larger, select
from stolon.codegen.cpu.kernel import CACHE_LINE, CpuKernel
from stolon.codegen.cpu.matmul.panels import STREAM_DISTANCE
from stolon.codegen.cpu.matmul.tile import Sums, pinned
from stolon.codegen.cpu.transcendental import ROUNDER
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.formats.arm_integers import dot_product
from stolon.codegen.formats.blocks import BlockFormat
from stolon.codegen.formats.format import TileShape
from stolon.codegen.formats.integers import add_pairs, has_vnni, vnni_product
from stolon.codegen.schedule.contractions import as_rows
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dtypes import F32, I8, I16, I32, U8, U32
from stolon.ir.quantized import SMALLEST_NORMAL

PART = 16  # activations that are rounded together. Every block is a whole number of these


def can_multiply_bytes(target: Target) -> bool:
    return target.has("ssse3") or target.has("dotprod")


def rounded_words(format: BlockFormat) -> int:
    return format.block // 4 + 2


def rounded_rows(schedule: Schedule, x: Lazy, format: BlockFormat) -> Lazy:
    rows, blocks = as_rows(schedule, x), -(-typical(x.shape[-1]) // format.block)
    result = Lazy.empty(I32, (rows.shape[0], blocks * rounded_words(format)))
    schedule.launch("round", _round_rows, rows, result, format)
    return result


def _round_rows(k: CpuKernel, rows: Lazy, result: Lazy, format: BlockFormat) -> None:
    """A block that holds an infinity or a NaN gets such a scale, so its row's results are not finite."""
    depth, per_byte = typical(rows.shape[1]), 8 // format.bits
    # One mask picks the same field from each of a word's four bytes. The activations go in that order.
    order = [
        word + byte * per_byte + field
        for word in range(0, PART, format.per_word)
        for field in range(per_byte)
        for byte in range(4)
    ]
    with k.share([rows.shape[0]], depth) as (row,), k.loop(0, -(-depth // format.block)) as block:

        def part(at: Reg) -> Reg:
            start = block * format.block + at
            mask = k.first_lanes(depth - start, PART) if depth % format.block else None
            return k.element(rows, [row, start]).load(PART, mask)

        largest = k.variable(k.constant(0, I32, PART))
        with k.loop(0, format.block, PART) as at:
            largest.set(larger(largest.get(), abs(part(at)).view(I32)))  # as bits, where NaN is the largest
        peak = across_lanes("max", largest.get()).view(F32)
        scale, total = larger(peak * (1 / 127), SMALLEST_NORMAL), k.variable(k.constant(0, I32, PART))
        place = k.writes(result.buffer) + row * k.size(result.shape[1]) + block * rounded_words(format)
        with k.loop(0, format.block, PART) as at:
            levels = (part(at) * (1 / scale) + ROUNDER).view(I32).to(I8)
            (place + at // 4).store(levels.shuffle(order).view(I32))
            total.set(total.get() + levels.to(I32))
        minus_sum = -across_lanes("add", total.get())
        place[format.block // 4] = select(peak.equals(0), peak, scale).view(I32)
        place[format.block // 4 + 1] = (
            minus_sum.to(F32).view(I32) if format.zero is None else minus_sum * format.zero
        )


@dataclass(frozen=True)
class ByteTile:
    format: BlockFormat
    blocks: int

    @staticmethod
    def shape(target: Target) -> TileShape:
        """The integer sums fill the registers. The float totals change once a block, and stay in memory."""
        return TileShape(8, 3, target.lanes) if target.registers == 32 else TileShape(4, 2, target.lanes)

    def call(self, k: CpuKernel, rows: Index, left: CpuPointer, panel: CpuPointer, sums: CpuPointer) -> None:
        name = "_".join(map(str, ("byte_tile", *vars(self.format).values(), self.blocks)))
        k.call_helper(name, [rows, left.address, panel.address, sums.address], self._define)

    def _define(self, f: LlvmFunction) -> None:
        rows, left, panel, sums = f.parameters
        done, tallest = f.variable(0), self.shape(f.target).rows
        for height in (tallest >> halvings for halvings in range(tallest.bit_length())):
            with f.loop(done.get(), rows - (height - 1), height) as top:
                rounded = CpuPointer.at(left, I32) + top * self.blocks * rounded_words(self.format)
                totals = CpuPointer.at(sums, F32) + top * self.format.width
                self._multiply(f, height, rounded, CpuPointer.at(panel, U32), totals)
                done.set(top + height)

    def _multiply(
        self, f: LlvmFunction, height: int, left: CpuPointer, panel: CpuPointer, totals: CpuPointer
    ) -> None:
        format, lanes = self.format, f.target.lanes
        columns, words, tail = range(0, format.width, lanes), rounded_words(format), format.block // 4
        for place in range(0, height * format.width, lanes):
            (totals + place).store(f.constant(0, F32, lanes))
        with f.loop(0, self.blocks) as number:
            block = panel + number * format.block_words
            rows = [left + number * words + row * self.blocks * words for row in range(height)]
            starts = [f.constant(0, I32) if format.zero is None else row[tail + 1] for row in rows]
            sums = [[f.variable(start.splat(lanes)) for _ in columns] for start in starts]
            if f.target.is_x86 and not has_vnni(f) and format.bits < 8:
                self._sum_in_halfwords(f, rows, block, sums)
            else:
                with f.loop(0, format.level_rows) as step:
                    self._step(f, rows, block, step, sums)
            for extra in range(format.level_rows * format.width, format.block_words, format.width):
                self._prefetch(block + extra)
            for index, column in enumerate(columns):
                zeros, scales = format.zeros(block + column, lanes), format.scales(block + column, lanes)
                for below, (row, own) in enumerate(zip(rows, sums, strict=True)):
                    value = own[index].get().to(F32)
                    if format.zero is None:
                        value = fma(zeros, row.view(F32)[tail + 1], value)
                    cell = totals + below * format.width + column
                    cell.store(fma(value, scales * row.view(F32)[tail], cell.load(lanes)))

    def _sum_in_halfwords(
        self, f: LlvmFunction, rows: list[CpuPointer], block: CpuPointer, sums: Sums
    ) -> None:
        """Widening costs a multiplication, so it waits for as many steps as cannot overflow 16 bits."""
        format, zero = self.format, f.constant(0, I16, 2 * f.target.lanes)
        most_per_step = format.per_word // 2 * ((1 << format.bits) - 1) * 128
        steps = math.gcd(format.level_rows, 1 << (2**15 // most_per_step).bit_length() - 1)
        with f.loop(0, format.level_rows, steps) as first:
            halfwords = [[f.variable(zero) for _ in own] for own in sums]
            with f.loop(0, steps) as step:
                self._step(f, rows, block, first + step, halfwords)
            for total, part in zip(chain(*sums), chain(*halfwords), strict=True):
                total.set(add_pairs(total.get(), part.get(), zero.like(1)))

    def _step(
        self, f: LlvmFunction, rows: list[CpuPointer], block: CpuPointer, step: Reg, sums: Sums
    ) -> None:
        """Adds the products of one word of each column's levels."""
        format, lanes, per_byte = self.format, f.target.lanes, 8 // self.format.bits
        held = 1 if f.target.is_x86 else min(per_byte, 2)  # Arm multiplies by one lane of a register
        self._prefetch(block + step * format.width)
        for first in range(0, per_byte, held):
            packed = [format.levels(block + x, step, lanes) for x in range(0, format.width, lanes)]
            fields = [[self._field(x, first + i) for x in packed] for i in range(held)]
            for row, own in zip(rows, sums, strict=True):
                fours = (row + (step * per_byte + first)).load(held)
                for i, levels in enumerate(fields):
                    four = fours.shuffle([i] * lanes) if held > 1 else fours.splat(lanes)
                    for vector, total in zip(levels, own, strict=True):
                        total.set(pinned(f, self._add_products(f, total.get(), vector, four)))

    def _prefetch(self, row: CpuPointer) -> None:
        for word in range(0, self.format.width, CACHE_LINE // 4):
            (row + word + STREAM_DISTANCE // 4).prefetch(1)

    def _field(self, words: Reg, field: int) -> Reg:
        """One level in each byte."""
        shift, mask = field * self.format.bits, (1 << self.format.bits) - 1
        if words.function.has("neon"):  # which shifts bytes, so the top field needs no mask
            return (words.view(U8) >> shift & mask).view(U32)
        return (words >> shift) & mask * 0x01010101

    def _add_products(self, f: LlvmFunction, total: Reg, levels: Reg, activations: Reg) -> Reg:
        """Of unsigned levels and signed activations: four to each word of `total`, or two to a halfword."""
        signed = activations.view(I8)
        if f.has("i8mm") and self.format.bits == 8:
            return dot_product("usdot", total, levels, signed)
        if f.has("dotprod"):
            # SDOT takes only signed bytes. Flipping its top bit makes one of a level, less 128.
            if self.format.bits == 8:
                lost = dot_product("sdot", total.like(0), signed.like(-128), signed)
                total, levels = total - lost, levels ^ 0x80808080
            return dot_product("sdot", total, levels, signed)
        if has_vnni(f):
            return vnni_product("vpdpbusd", total, levels.view(I8), signed)
        if self.format.bits < 8:
            return total + _paired_products(levels, signed)
        # The sum of a pair saturates at 16 bits, so levels of 8 bits go in two halves.
        for shift in (0, 4):
            paired = _paired_products(levels >> shift & 0x0F0F0F0F, signed)
            total = add_pairs(total, paired, paired.like(1 << shift))
        return total


def _paired_products(levels: Reg, signed: Reg) -> Reg:
    """Each halfword holds the sum of two, on any x86."""
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[levels.lanes]
    return levels.function.call(f"llvm.x86.{name}", [levels.view(I8), signed], I16, 2 * levels.lanes)
