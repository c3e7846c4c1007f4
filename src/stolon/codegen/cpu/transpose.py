"""Transposing float32 matrices in registers, a square of vectors at a time."""

from stolon.codegen.builder.llvm import CpuPointer, LlvmFunction
from stolon.codegen.builder.values import Index, smaller
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.core.dtypes import F32, I32


def transpose(
    k: CpuKernel, source: CpuPointer, stride: Index, rows: Index, columns: Index, to: CpuPointer, pitch: Index
) -> None:
    """`to[column * pitch + row] = source[row * stride + column]`.

    Only those elements are read, but whole squares are written: `to` needs room for that.
    """
    k.call_helper("transpose", [source.address, stride, rows, columns, to.address, pitch], _define)


def _define(f: LlvmFunction) -> None:
    source, stride, rows, columns, to, pitch = f.parameters
    lanes = f.target.lanes
    with f.loop(0, rows, lanes) as top, f.loop(0, columns, lanes) as left:
        mask = f.vector(range(lanes), I32) < smaller(columns - left, lanes).to(I32)
        corner = CpuPointer.at(source, F32) + left
        square = [(corner + smaller(top + i, rows - 1) * stride).load(lanes, mask) for i in range(lanes)]
        distance = 1
        while distance < lanes:  # each round swaps the off-diagonal blocks of one size
            upper = [lanes + i - distance if i & distance else i for i in range(lanes)]
            lower = [lanes + i if i & distance else i + distance for i in range(lanes)]
            for i in (i for i in range(lanes) if not i & distance):
                a, b = square[i], square[i + distance]
                square[i], square[i + distance] = a.shuffle(upper, b), a.shuffle(lower, b)
            distance *= 2
        for i, vector in enumerate(square):
            (CpuPointer.at(to, F32) + (left + i) * pitch + top).store(vector)
