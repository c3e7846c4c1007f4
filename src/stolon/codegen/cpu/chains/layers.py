"""What a chain knows of its layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer
from stolon.core.dims import Dim, product
from stolon.ir.window import Window


class Lines(NamedTuple):
    """A matrix's rows, as the lines of images. A line is all that has one index on the first spatial axis."""

    images: Dim
    height: Dim
    rows: Dim  # of a line


@dataclass(frozen=True)
class BandedKernel:
    """A deferred kernel that can make any band of its rows, if its epilogue asks for one."""

    write: Callable[[CpuKernel, RowEpilogue], None]
    data: Lazy  # what it reads: [*rows, depth], or with a window [images, *spatial, channels]
    private: bool = False  # whether nothing else reads that
    window: Window | None = None
    weight_bytes: int = 0
    multiple: int = 1  # the lines that it makes together

    def __call__(self, k: CpuKernel, epilogue: RowEpilogue) -> None:
        self.write(k, epilogue)

    @property
    def lines_read(self) -> Lines:
        shape = self.data.shape[:-1]
        return Lines(shape[0], shape[1], product(shape[2:])) if self.window else Lines(1, product(shape), 1)

    def lines_made(self, read: Lines) -> Lines:
        if self.window is None:
            return read
        height, *others = self.window.positions(self.data.shape[1:-1])
        return Lines(read.images, height, product(others))


class ChainLayer(NamedTuple):
    kernel: BandedKernel
    epilogue: RowEpilogue

    @property
    def result(self) -> Buffer:
        assert self.epilogue.work.destination.buffer is not None
        return self.epilogue.work.destination.buffer
