"""The machine's peak rates of arithmetic and of reading."""

import argparse
import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from stolon.backends.cpu.code import LinkedCode
from stolon.backends.cpu.target import host_target
from stolon.codegen.builder.llvm import CpuPointer, LlvmFunction
from stolon.codegen.cpu import machine
from stolon.codegen.cpu.matmul.tile import FLOATS, pinned
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.formats import choose_format
from stolon.codegen.formats.format import WeightFormat
from stolon.core.dtypes import I8, I32, U8
from stolon.system.cores import available_cores

SUMS = 12  # independent of one another: enough to hide an instruction's latency, and they fit in registers
STEPS = 1 << 23
STREAMS = 8  # a core fetches more at once from several places than from one
CACHE_LINE = 64
MEMORY_BYTES = 1 << 30  # far more than any cache holds
TRIES = 5


class Ceilings(NamedTuple):
    """Each is per second, on all the threads together. A multiply-add is two operations."""

    float_operations: float
    integer_operations: float
    bytes_read: float

    def __str__(self) -> str:
        flops, integers, read = (rate / 1e9 for rate in self)
        return f"{flops:.0f} GFLOP/s, {integers:.0f} GOP/s on 8-bit integers, {read:.1f} GB/s"


def measure_ceilings(threads: int) -> Ceilings:
    target = host_target()
    integers = choose_format(U8, Lazy.constant(np.ones(1, I8)), target)
    operations = 2 * SUMS * target.lanes * STEPS * threads
    share = MEMORY_BYTES // threads // (STREAMS * CACHE_LINE) * (STREAMS * CACHE_LINE)
    memory = np.ones(threads * share // 4, np.float32)
    starts = [memory.ctypes.data + thread * share for thread in range(threads)]
    return Ceilings(
        operations / _seconds(partial(_multiply, FLOATS), starts, STEPS),
        operations * integers.factors / _seconds(partial(_multiply, integers), starts, STEPS),
        memory.nbytes / _seconds(_read, starts, share),
    )


def _multiply(format: WeightFormat, f: LlvmFunction) -> None:
    address, steps = f.parameters
    dtype, lanes = format.dtype, f.target.lanes
    operand = f.variable(CpuPointer.at(address, dtype).load(lanes))
    sums = [f.variable(f.constant(index, dtype, lanes)) for index in range(SUMS)]
    with f.loop(0, steps):
        for total in sums:
            factor = operand.get()
            total.set(pinned(f, format.multiply_add(factor, factor, total.get())))
            operand.set(pinned(f, factor))  # or equal products would be computed once


def _read(f: LlvmFunction) -> None:
    address, size = f.parameters
    memory, length, vector = CpuPointer.at(address, U8), size // STREAMS, f.target.vector_bytes
    with f.loop(0, length, CACHE_LINE) as position:
        for stream in range(STREAMS):
            line = memory + (length * stream + position)
            (line + 16 * CACHE_LINE).prefetch()
            pinned(f, line.view(I32).load(vector // 4))


def _seconds(write: Callable[[LlvmFunction], None], addresses: list[int], amount: int) -> float:
    """The best time in which a kernel runs once on each address, all at the same time."""
    function = LlvmFunction(host_target(), 2)
    write(function)
    code = LinkedCode([machine.object_code([function.finish("probe")], function.target)], ["probe"])
    kernel = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(code["probe"])
    together = threading.Barrier(len(addresses))

    def run(address: int) -> tuple[float, float]:
        together.wait()
        start = time.perf_counter()
        kernel(address, amount)
        return start, time.perf_counter()

    with ThreadPoolExecutor(len(addresses)) as pool:
        tries = [np.array(list(pool.map(run, addresses))) for _ in range(TRIES)]
    return float(min(np.ptp(times) for times in tries))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(measure_ceilings(available_cores()))
