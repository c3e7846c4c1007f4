"""The frame of every GPU kernel: its arguments, its grid of work-groups, and their local memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from stolon.backends.gpu.abi import CHECK_BITS, POINTER_BYTES, SIZE_BYTES
from stolon.backends.gpu.target import GpuTarget
from stolon.codegen.builder.c import INDEX, CFunction, c_type
from stolon.codegen.builder.kernel import Kernel
from stolon.codegen.builder.pointer import Pointer, memory_dtype
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.expressions.terms import Buffer, Lookup
from stolon.core.dims import Dim, bounds, ceil_div, product
from stolon.core.dtypes import DType

LARGEST_GROUP = 256
WARP = 32
LOCAL_BYTES = 32 << 10
NARROW_LIMIT = 1 << 30  # leaves 32-bit indices room for a sum of two, and for the overhang of a tile


def group_limit(target: GpuTarget) -> int:
    """The most threads that a work-group may have. It is a power of two."""
    return 1 << (min(target.largest_group, LARGEST_GROUP).bit_length() - 1)


def argument_bytes(arguments: Iterable[Buffer | Dim]) -> int:
    """With the status and the launch's number."""
    own = sum(POINTER_BYTES if isinstance(x, Buffer) else SIZE_BYTES for x in arguments)
    return own + POINTER_BYTES + SIZE_BYTES


class GpuKernel(CFunction, Kernel):
    """`units` work-groups of `grain` threads; see `backends.gpu.abi`.

    No thread returns early, since others may wait at a barrier.
    """

    grain: int

    def __init__(self, target: GpuTarget, family: str) -> None:
        Kernel.__init__(self, family)
        CFunction.__init__(self)
        self.target, self.largest_group = target, group_limit(target)
        self.thread = Reg(self, INDEX, 1, "thread")  # within its group
        self.provided: str | None = None
        self._local_bytes = 0
        self._locals: list[str] = []

    @property
    def has_shuffles(self) -> bool:
        return self.target.dialect == "cuda"

    def reads(self, buffer: Buffer) -> Pointer:
        return Pointer(self, buffer.dtype, self._to_read(buffer).name)

    def writes(self, buffer: Buffer) -> Pointer:
        return Pointer(self, buffer.dtype, self._to_write(buffer).name)

    def delegate(self, name: str, arguments: Iterable[Buffer | Dim], result: Buffer) -> None:
        """Stand for a kernel that the driver provides."""
        self.provided, self.arguments, self.written = name, list(arguments), {result: None}

    def groups(self, extents: Sequence[Dim], threads: int) -> list[Index]:
        """Run a work-group for each point of a grid. Gives this group's point."""
        assert threads <= self.largest_group
        self.units, self.grain = product(extents), threads
        return self.unravel(Reg(self, INDEX, 1, "group"), extents)

    @contextmanager
    def threads(self, extents: Sequence[Dim]) -> Iterator[list[Index]]:
        """Run a thread for each point of a grid, neighbours along its last axis. It allows no barrier."""
        count = product(extents)
        threads = min(self.largest_group, -(-max(bounds(count)[1], 1) // WARP) * WARP)
        [group] = self.groups([ceil_div(count, threads)], threads)
        flat = group * threads + self.thread
        with self.when(count % threads == 0 or flat < self.size(count)):
            yield self.unravel(flat, extents)

    def local(self, dtype: DType, count: int) -> Pointer:
        """An array that the work-group shares."""
        name = self.fresh("shared")
        self._local_bytes += -(-count * dtype.itemsize // 16) * 16
        assert self._local_bytes <= LOCAL_BYTES
        self._locals.append(f"  LOCAL({c_type(memory_dtype(dtype))}, {name}, {max(count, 1)});")
        return Pointer(self, dtype, name)

    def beyond(self, start: Pointer, distance: Reg, dtype: DType) -> Pointer:
        """Memory of another type, that many bytes from the start of a buffer."""
        name, element = self.fresh("far"), c_type(memory_dtype(dtype))
        self.do(f"GLOBAL {element} *{name} = (GLOBAL {element} *)((GLOBAL char *){start.name} + {distance});")
        return Pointer(self, dtype, name)

    def barrier(self, for_buffers: bool = False) -> None:
        """Every thread of the group must come here. It then sees what the others wrote to local memory."""
        self.do("BUFFER_BARRIER();" if for_buffers else "BARRIER();")

    def shuffled(self, value: Reg, distance: int) -> Reg:
        """That of the thread whose number differs in the bit `distance`. The whole warp must come here."""
        lanes = f"{(1 << min(self.grain, WARP)) - 1:#x}u"
        return self.call("__shfl_xor_sync", [lanes, value, distance], value.dtype)

    def fail_if(self, stray: Reg, lookup: Lookup) -> None:
        check = self._check_number(lookup)
        self.do(f"if ({stray} && *status == 0) *status = number << {CHECK_BITS} | {check};")

    def text(self, name: str) -> str:
        """In terms of the macros of `dialects`."""
        parameters, opening = [], []
        overlapping = {buffer for pair in self.in_place for buffer in pair}
        for number, argument in enumerate(self.arguments):
            if isinstance(argument, Buffer):
                qualifier = "" if argument in self.written else "const "
                element = qualifier + c_type(memory_dtype(argument.dtype))
                alone = "" if argument in overlapping else "RESTRICT "
                parameters.append(f"BUFFER({element}, {alone}raw{number}, start{number})")
                opening.append(f"  GLOBAL {element} *a{number} = AT({element}, raw{number}, start{number});")
            else:
                parameters.append(f"i64 size{number}")
                opening.append(f"  idx a{number} = size{number};")
        parameters += ["BUFFER(i64, raw_status, start_status)", "i64 number"]
        width = 32 if self._is_narrow() else 64
        return "\n".join(
            [
                f"KERNEL({self.grain}) {name}({', '.join(parameters)}) {{",
                f"  typedef i{width} idx; typedef u{width} uidx;",
                *self._locals,
                "  idx group = GROUP, thread = THREAD;",
                "  GLOBAL i64 *status = AT(i64, raw_status, start_status);",
                *opening,
                *self.lines,
                "}\n",
            ]
        )

    def _is_narrow(self) -> bool:
        sizes = (x.count if isinstance(x, Buffer) else x for x in self.arguments)
        dims = (self.largest_index, self.units * self.grain, *sizes)
        return all(abs(bound) < NARROW_LIMIT for dim in dims for bound in bounds(dim))

    def _receive(self, number: int) -> Reg:
        return Reg(self, INDEX, 1, f"a{number}")
