"""A register tile's sums, which are taken in short runs and then added up in memory.

Each addition rounds at the size of the total so far, so one long sum errs in proportion to the root of its
length. Where the runs end depends on the depth alone, never on the number of rows or of threads.
"""

from stolon.codegen.builder.llvm import CpuPointer, LlvmFunction
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.formats.format import TileShape

LONGEST_RUN = 128  # steps; half as many cost a large matmul 3% of its speed


def run_length(f: LlvmFunction, depth: Reg, multiple: int) -> Reg:
    """Cuts `depth` into the fewest runs, and about equal ones, since those err least."""
    length = f.variable(LONGEST_RUN)
    with f.when(depth > LONGEST_RUN):
        runs = (depth + (LONGEST_RUN - 1)) // LONGEST_RUN
        length.set(((depth - 1) // runs + multiple) & -multiple)
    return length.get()


class BlockedSums:
    """`out` is [rows][pitch]. It is added to if `resume` is non-zero, or else replaced."""

    def __init__(self, f: LlvmFunction, out: CpuPointer, shape: TileShape, pitch: int, resume: Index) -> None:
        rows, vectors, lanes = shape
        self._f, self._lanes = f, lanes
        cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
        self._places = {(row, vector): out + (row * pitch + vector * lanes) for row, vector in cells}
        self.registers = {cell: f.variable(f.constant(0, out.dtype, lanes)) for cell in cells}
        self._resume, self._steps = f.variable(resume), f.variable(0)

    def make_room(self, steps: Index) -> None:
        """Start a new run, unless this one can take `steps` more."""
        with self._f.when(self._steps.get() + steps > LONGEST_RUN):
            self.save()
        self._steps.set(self._steps.get() + steps)

    def save(self) -> None:
        with self._f.when(~self._resume.get().equals(0)):
            for cell, total in self.registers.items():
                total.set(total.get() + self._places[cell].load(self._lanes))
        for cell, total in self.registers.items():
            self._places[cell].store(total.get())
            total.set(0)
        self._resume.set(1)
        self._steps.set(0)
