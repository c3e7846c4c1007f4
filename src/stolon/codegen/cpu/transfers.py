"""Kernels that move bytes between files and memory or within memory, on all threads.

A thread reads the share of a weight that it then multiplies by, so the bytes are still in its cache.
A kernel for files has as its first argument the address of a file descriptor.
"""

from stolon.backends.cpu.abi import PANEL_CHUNK, TRANSFER_BLOCK, TRANSFER_FAILED
from stolon.backends.cpu.target import Target
from stolon.codegen.builder.llvm import CpuPointer, LlvmDefinition, LlvmFunction
from stolon.codegen.builder.values import Reg, select, smaller
from stolon.codegen.cpu import system_calls
from stolon.core.dtypes import I32, I64, U8


def transfer_kernels(target: Target) -> list[LlvmDefinition]:
    blocks = _blocks(target, "read_blocks", writes=False), _blocks(target, "write_blocks", writes=True)
    return [*blocks, _prefetch(target), _rows(target), _copy(target)]


def _blocks(target: Target, name: str, *, writes: bool) -> LlvmDefinition:
    f = LlvmFunction(target, 4)
    file, offset, size, memory = _arguments(f, 4)
    start, end = f.parameters[1] * TRANSFER_BLOCK, smaller(f.parameters[2] * TRANSFER_BLOCK, size)
    _move(f, file, memory + start, end - start, offset + start, writes=writes)
    return f.finish(name)


def _copy(target: Target) -> LlvmDefinition:
    f = LlvmFunction(target, 4)
    size, *addresses = (CpuPointer.at(f.parameters[0], I64)[i] for i in range(3))
    start, end = f.parameters[1] * TRANSFER_BLOCK, smaller(f.parameters[2] * TRANSFER_BLOCK, size)
    destination, source = (str(CpuPointer.at(address + start, U8)) for address in addresses)
    f.call_void("llvm.memcpy.p0.p0.i64", [destination, source, end - start, "i1 false"])
    return f.finish("copy_blocks")


def _prefetch(target: Target) -> LlvmDefinition:
    f = LlvmFunction(target, 4)
    system_calls.prefetch(f, *_arguments(f, 3))
    return f.finish("prefetch_blocks")


def _rows(target: Target) -> LlvmDefinition:
    """A unit is one index. Its only check is that of the lookup which it stands in for.

    With `width` rows to a panel, the elements of a row lie that many apart.
    """
    f = LlvmFunction(target, 4)
    file, offset, rows, row_bytes, width, itemsize, indices, result = _arguments(f, 8)
    chunk = CpuPointer.on_stack(f, U8, PANEL_CHUNK)
    share = PANEL_CHUNK // (width * itemsize) * itemsize  # of a chunk's bytes, for each row
    with f.loop(f.parameters[1], f.parameters[2]) as unit:
        index = CpuPointer.at(indices, I64)[unit]
        row = select(index < 0, index + rows, index)
        f.return_if((row < 0) | (row >= rows), 1)
        panel, own = offset + row // width * width * row_bytes, chunk + row % width * itemsize
        destination = CpuPointer.at(result, U8) + unit * row_bytes
        with f.when(width.equals(1)):
            _move(f, file, destination.address, row_bytes, panel)
        with f.when(width > 1), f.loop(0, row_bytes, share) as done:
            size = smaller(row_bytes - done, share)
            _move(f, file, chunk.address, size * width, panel + done * width)
            with f.loop(0, size, itemsize) as at, f.loop(0, itemsize) as byte:
                destination[done + at + byte] = own[at * width + byte]
    return f.finish("read_rows")


def _arguments(f: LlvmFunction, count: int) -> list[Reg]:
    file, *others = (CpuPointer.at(f.parameters[0], I64)[i] for i in range(count))
    return [CpuPointer.at(file, I64).load().to(I32), *others]


def _move(f: LlvmFunction, file: Reg, memory: Reg, size: Reg, offset: Reg, *, writes: bool = False) -> None:
    """The system may move less than it was asked to."""
    done = f.variable(0)
    with f.repeat() as leave_if:
        leave_if(done.get() >= size)
        moved = system_calls.move(f, file, memory + (at := done.get()), size - at, offset + at, writes=writes)
        f.return_if(moved <= 0, TRANSFER_FAILED)
        done.set(done.get() + moved)
