"""What the native driver asks of the target's operating system, which need not be this machine's."""

from typing import Literal

from stolon.codegen.builder.llvm import CpuPointer, LlvmFunction
from stolon.codegen.builder.values import Reg, select, smaller
from stolon.core.dtypes import F64, I32, I64
from stolon.system.calls import CALLS, WILL_NEED

MOST_MOVED_BYTES = 1 << 30  # in one call. Windows counts them in 32 bits, and macOS refuses 2 GiB


def call(f: LlvmFunction, name: Literal["lock", "unlock", "wake_all", "yield_core"], *arguments: Reg) -> None:
    """One that takes the same arguments on every system."""
    f.call_void(getattr(CALLS[f.target.system], name), arguments)


def sleep(f: LlvmFunction, condition: Reg, mutex: Reg) -> None:
    for_ever = ["i32 -1", "i32 0"] if f.target.system == "windows" else []
    f.call_void(CALLS[f.target.system].sleep, [condition, mutex, *for_ever])


def now(f: LlvmFunction) -> Reg:
    """In nanoseconds, from any origin."""
    calls, words = CALLS[f.target.system], CpuPointer.on_stack(f, I64, 2)
    if f.target.system != "windows":
        f.call_void(calls.read_clock, [f"i32 {calls.clock}", words.address])
        return words[0] * 1_000_000_000 + words[1]
    f.call_void(calls.read_clock, [words.address])
    f.call_void("QueryPerformanceFrequency", [(words + 1).address])
    return (words[0].to(F64) * (1e9 / words[1].to(F64))).to(I64)


def move(f: LlvmFunction, file: Reg, memory: Reg, size: Reg, offset: Reg, *, writes: bool) -> Reg:
    """Between a descriptor and memory. Gives the bytes moved, perhaps fewer, and at most 0 if it failed."""
    calls, size = CALLS[f.target.system], smaller(size, MOST_MOVED_BYTES)
    name = calls.write_at if writes else calls.read_at
    if f.target.system != "windows":
        return f.call(name, [file, memory, size, offset])
    overlapped, moved = CpuPointer.on_stack(f, I64, 4), CpuPointer.on_stack(f, I64, 1)
    overlapped[0], overlapped[1], overlapped[2], overlapped[3], moved[0] = 0, 0, offset, 0, 0
    handle = f.call("_get_osfhandle", [file])
    succeeded = f.call(name, [handle, memory, size.to(I32), moved.address, overlapped.address], I32)
    return select(succeeded.equals(0), 0, moved[0])


def prefetch(f: LlvmFunction, file: Reg, offset: Reg, size: Reg) -> None:
    if name := CALLS[f.target.system].prefetch:
        with f.when(size > 0):  # a length of 0 would mean the rest of the file
            f.call_void(name, [file, offset, size, f"i32 {WILL_NEED}"])
