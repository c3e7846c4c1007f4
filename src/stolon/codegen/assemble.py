"""Writes the kernels of a schedule, numbers its buffers, and groups its launches into segments."""

from collections.abc import Callable

import numpy as np

from stolon.codegen.cpu.kernel import FIRST_PIECE, PIECE_COUNT, Kernel
from stolon.codegen.drafts import Draft, untangled
from stolon.codegen.lazy import Lazy
from stolon.codegen.library import Library
from stolon.codegen.lowering import Lowered
from stolon.codegen.schedule import HostStep, KernelStep, RepeatStep
from stolon.codegen.terms import Buffer, Cursor
from stolon.core.dims import Dim, exact_quotient
from stolon.core.dtypes import Array
from stolon.core.guards import Guard
from stolon.program.program import Address, HostCall, Launch, Operand, Pieces, Repeat, Segment, Slot, Step


class Assembler:
    """`keep` stores a weight and returns its number."""

    def __init__(
        self,
        library: Library,
        keep: Callable[[Array], int],
        guards: dict[str, list[Guard]],
        progress: Callable[[float], None],
    ) -> None:
        self.library, self.keep, self.guards, self.progress = library, keep, guards, progress
        self.slots: list[Slot] = []
        self.texts: dict[int, tuple[str, ...]] = {}
        self._numbers: dict[Buffer, int] = {}

    def assemble(self, lowered: Lowered) -> tuple[tuple[Step, ...], tuple[Operand, ...]]:
        """The program's steps and its outputs."""
        existing = {self._slot(buffer) for buffer in lowered.inputs}
        parts: list[HostCall | Draft] = []
        for done, step in enumerate(lowered.steps):
            self.progress(done / len(lowered.steps))
            if isinstance(step, HostStep):
                parts.append(self._host_call(step))
                continue
            run = parts[-1] if parts and isinstance(parts[-1], Draft) else Draft()
            was_empty = not run.launches
            self._extend(run, step)
            if was_empty and run.launches:
                parts.append(run)
        outputs = tuple(map(self._operand, lowered.outputs))
        for buffer, number in self._numbers.items():
            if buffer.rarely_read and buffer.contents:
                self.slots[number] = self.slots[number]._replace(weight=self.keep(buffer.contents()))
        weights = (number for number, slot in enumerate(self.slots) if slot.weight is not None)
        parts = list(untangled(parts, [*existing, *weights]))

        last_part = {}
        for index, part in enumerate(parts):
            used = part.reads if isinstance(part, HostCall) else part.lifetimes()
            last_part.update(dict.fromkeys(used, index))
        last_part.update(dict.fromkeys((output.slot for output in outputs), len(parts)))

        result: list[Step] = []
        for index, part in enumerate(parts):
            if isinstance(part, HostCall):
                result.append(part)
            else:
                outliving = {slot for slot in part.lifetimes() if last_part[slot] > index}
                result.append(self._segment(part, existing, outliving))
            existing.update(result[-1].creates)
        return tuple(result), outputs

    def _segment(self, run: Draft, existing: set[int], outliving: set[int]) -> Segment:
        used = [life for life in run.lifetimes().values() if self.slots[life.slot].weight is None]
        new = [life for life in used if life.slot not in existing]
        return Segment(
            tuple(run.launches),
            scratch=tuple(dict.fromkeys(run.scratch)),
            temporaries=tuple(life for life in new if life.slot not in outliving),
            reads=tuple(life.slot for life in used if life.slot in existing),
            creates=tuple(life.slot for life in new if life.slot in outliving),
            repeats=tuple(run.repeats),
        )

    def _extend(self, run: Draft, step: KernelStep | RepeatStep) -> None:
        first = len(run.launches)
        for kernel in step.body if isinstance(step, RepeatStep) else [step]:
            assert isinstance(kernel, KernelStep), "only kernels can be repeated"
            launch, scratch = self._launch(kernel)
            run.launches.append(launch)
            run.scratch.append(scratch)
        if isinstance(step, RepeatStep) and step.body:
            run.repeats.append(Repeat(first, len(run.launches) - 1, step.times))

    def _launch(self, step: KernelStep) -> tuple[Launch, Dim]:
        k = Kernel(self.library.target, step.family)
        step.write(k)
        arguments = tuple(self._address(x) if isinstance(x, Buffer) else x for x in k.arguments)
        launch = Launch(
            self.library.add(k),
            step.family,
            k.units,
            k.grain,
            arguments,
            step.origin,
            k.flops,
            tuple(k.checks),
            tuple(dict.fromkeys(self._address(buffer).slot for buffer in k.written)),
            in_place=tuple((self._slot(source), self._slot(result)) for source, result in k.in_place),
        )
        return launch if k.divisible is None else self._divisible(launch, *k.divisible), k.scratch_bytes

    def _divisible(self, launch: Launch, weight: Buffer, count: int) -> Launch:
        pieces = Pieces(self._slot(weight), count, *map(launch.arguments.index, (FIRST_PIECE, PIECE_COUNT)))
        units = exact_quotient(launch.units, PIECE_COUNT)
        assert units is not None
        return launch._replace(units=units * count, pieces=pieces).on_pieces(0, count)

    def _host_call(self, step: HostStep) -> HostCall:
        node = step.node
        operands, results = tuple(map(self._operand, step.operands)), tuple(map(self._slot, step.results))
        guards = () if node.label is None else tuple(self.guards[node.label])
        return HostCall(node.op, node.attrs, operands, results, node.origin, node.label, guards)

    def _operand(self, value: Lazy) -> Operand:
        return Operand(self._slot(value.buffer), value.shape)

    def _address(self, buffer: Buffer) -> Address:
        if not isinstance(buffer, Cursor):
            return Address(self._slot(buffer))
        itemsize = buffer.dtype.itemsize
        return Address(self._slot(buffer.whole), buffer.start * itemsize, buffer.step * itemsize)

    def _slot(self, buffer: Buffer) -> int:
        if buffer not in self._numbers:
            number = self._numbers[buffer] = len(self.slots)
            weight = None
            is_constant = buffer.contents is not None or buffer.count == 0  # no kernel writes an empty tensor
            if is_constant and not buffer.rarely_read:
                contents = buffer.contents() if buffer.contents else np.empty(0, buffer.dtype)
                if buffer.dtype.hasobject:
                    self.texts[number] = tuple(contents.flat)
                else:
                    weight = self.keep(contents)
            self.slots.append(Slot(buffer.dtype, buffer.count, weight))
        return self._numbers[buffer]
