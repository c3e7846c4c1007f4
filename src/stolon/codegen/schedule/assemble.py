"""Writes the kernels of a schedule, numbers its buffers, and groups its launches into segments.

A buffer has a slot on each device that uses it. The first is its home, from which the others are copied.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import takewhile

import numpy as np

from stolon.codegen.builder.kernel import FIRST_PIECE, PIECE_COUNT
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer, Cursor
from stolon.codegen.schedule.donation import write_in_place
from stolon.codegen.schedule.kernel_writer import KernelWriter
from stolon.codegen.schedule.lowering import Lowered
from stolon.codegen.schedule.schedule import HostStep, KernelStep, RepeatStep
from stolon.codegen.schedule.segment_cuts import OpenSegment, Part, untangled
from stolon.core.dims import Dim, exact_quotient
from stolon.core.dtypes import Array
from stolon.ir.graph import Graph
from stolon.ir.origin import Origin
from stolon.ir.primitives.control import steering_operands
from stolon.program.program import (
    CPU,
    Address,
    Copy,
    Donation,
    HostCall,
    Launch,
    Operand,
    Pieces,
    Repeat,
    Segment,
    Slot,
    Step,
)


class Assembler:
    """`keep` stores a weight and returns its number."""

    def __init__(
        self, graph: Graph, keep: Callable[[Array], int], progress: Callable[[str, float], None]
    ) -> None:
        self.graph, self.keep, self.progress = graph, keep, progress
        self.slots: list[Slot] = []
        self.texts: dict[int, tuple[str, ...]] = {}
        self.donations: tuple[Donation, ...] = ()
        self._kernels = KernelWriter()
        self._numbers: dict[Buffer, dict[str, int]] = {}  # by device
        self._uncopied: dict[int, int] = {}  # slots that no step fills yet, each with its source

    def assemble(self, lowered: Lowered) -> tuple[tuple[Step, ...], tuple[Operand, ...]]:
        """The program's steps and its outputs."""
        existing = {self._slot(buffer, CPU) for buffer in lowered.inputs}
        parts = _inputs_first(self._parts(lowered.steps), existing)
        outputs = tuple(self._operand(value, self._home(value.buffer)) for value in lowered.outputs)
        self._keep_weights()
        weights = (number for number, slot in enumerate(self.slots) if slot.weight is not None)
        parts = list(untangled(parts, [*existing, *weights]))
        if self.graph.donations:
            parts, self.donations = write_in_place(self.graph, parts, outputs, lowered.device)

        last_part = {}
        for index, part in enumerate(parts):
            used = part.lifetimes() if isinstance(part, OpenSegment) else part.reads
            last_part.update(dict.fromkeys(used, index))
        last_part.update(dict.fromkeys((output.slot for output in outputs), len(parts)))

        result: list[Step] = []
        for index, part in enumerate(parts):
            if not isinstance(part, OpenSegment):
                result.append(part)
            else:
                outliving = {slot for slot in part.lifetimes() if last_part[slot] > index}
                result.append(self._segment(part, existing, outliving))
            existing.update(result[-1].creates)
        return tuple(result), outputs

    def _parts(self, steps: Sequence[KernelStep | HostStep | RepeatStep]) -> list[Part]:
        """A copy comes before the whole run of launches that needs it, and so never cuts one."""
        parts: list[Part] = []
        for done, step in enumerate(steps):
            self.progress("writing kernels", done / len(steps))
            if isinstance(step, HostStep):
                call = self._host_call(step)
                parts += [*self._copies(call.origin), call]
            elif kernels := step.body if isinstance(step, RepeatStep) else [step]:
                device = kernels[0].backend.device
                if not (parts and isinstance(parts[-1], OpenSegment) and parts[-1].device == device):
                    parts.append(OpenSegment(device))
                run = parts[-1]
                assert isinstance(run, OpenSegment)
                for kernel in kernels:
                    launch, scratch = self._launch(kernel)
                    run.launches.append(launch)
                    run.scratch.append(scratch)
                    parts[-1:-1] = self._copies(kernel.origin)
                if isinstance(step, RepeatStep):
                    end = len(run.launches)
                    run.repeats.append(Repeat(end - len(kernels), end - 1, step.times))
        return parts

    def _keep_weights(self) -> None:
        """After all kernels are written, so that other threads can compile those meanwhile."""
        weights = [x for x in self._numbers if _is_constant(x) and not x.dtype.hasobject]
        for done, buffer in enumerate(sorted(weights, key=lambda x: x.rarely_read)):
            self.progress("packing weights", done / len(weights))
            weight = self.keep(_contents(buffer))
            for number in self._numbers[buffer].values():
                self.slots[number] = self.slots[number]._replace(weight=weight)

    def _copies(self, reader: Origin) -> list[Copy]:
        copies = [Copy(source, destination, reader) for destination, source in self._uncopied.items()]
        self._uncopied.clear()
        return copies

    def _segment(self, run: OpenSegment, existing: set[int], outliving: set[int]) -> Segment:
        used = [life for life in run.lifetimes().values() if self.slots[life.slot].weight is None]
        new = [life for life in used if life.slot not in existing]
        return Segment(
            tuple(run.launches),
            scratch=tuple(dict.fromkeys(run.scratch)),
            temporaries=tuple(life for life in new if life.slot not in outliving),
            reads=tuple(life.slot for life in used if life.slot in existing),
            creates=tuple(life.slot for life in new if life.slot in outliving),
            repeats=tuple(run.repeats),
            device=run.device,
            overwrites_state=run.overwrites_state,
        )

    def _launch(self, step: KernelStep) -> tuple[Launch, Dim]:
        device = step.backend.device
        name, k, renamed = self._kernels.write(step)

        def address(buffer: Buffer) -> Address:
            return self._address(renamed.get(buffer, buffer), device)

        def slot(buffer: Buffer) -> int:
            return self._slot(renamed.get(buffer, buffer), device)

        launch = Launch(
            name,
            step.family,
            k.units,
            k.grain,
            tuple(address(x) if isinstance(x, Buffer) else x for x in k.arguments),
            step.origin,
            k.flops,
            tuple((renamed.get(origin, origin), extent) for origin, extent in k.checks),
            tuple(dict.fromkeys(address(buffer).slot for buffer in k.written)),
            in_place=tuple((slot(x), slot(y)) for x, y in k.in_place),
            panel_width=k.panel_width,
        )
        if k.divisible is not None:
            weight, count = k.divisible
            launch = _in_pieces(launch, slot(weight), count)
        return launch, k.scratch_bytes

    def _host_call(self, step: HostStep) -> HostCall:
        node = step.node
        on_host = steering_operands(node.op, node.attrs, len(step.operands))
        operands = tuple(
            self._operand(x, CPU if i in on_host else step.device) for i, x in enumerate(step.operands)
        )
        results = tuple(self._slot(result, step.device) for result in step.results)
        guards = () if node.label is None else tuple(self.graph.guards[node.label])
        return HostCall(node.op, node.attrs, operands, results, node.origin, node.label, guards, step.device)

    def _operand(self, value: Lazy, device: str) -> Operand:
        return Operand(self._slot(value.buffer, device), value.shape)

    def _address(self, buffer: Buffer, device: str) -> Address:
        if not isinstance(buffer, Cursor):
            return Address(self._slot(buffer, device))
        itemsize = buffer.dtype.itemsize
        return Address(self._slot(buffer.whole, device), buffer.start * itemsize, buffer.step * itemsize)

    def _home(self, buffer: Buffer) -> str:
        return CPU if _is_constant(buffer) else next(iter(self._numbers.get(buffer, [CPU])))

    def _slot(self, buffer: Buffer, device: str) -> int:
        numbers = self._numbers.setdefault(buffer, {})
        if device not in numbers:
            number = len(self.slots)
            if not _is_constant(buffer):
                if numbers:
                    self._uncopied[number] = numbers[self._home(buffer)]
            elif buffer.dtype.hasobject:
                self.texts[number] = tuple(_contents(buffer).flat)
            numbers[device] = number
            self.slots.append(Slot(buffer.dtype, buffer.count, None, device))
        return numbers[device]


def _is_constant(buffer: Buffer) -> bool:
    return buffer.contents is not None or buffer.count == 0  # no kernel writes an empty tensor


def _contents(constant: Buffer) -> Array:
    return constant.contents() if constant.contents else np.empty(0, constant.dtype)


def _in_pieces(launch: Launch, weight: int, count: int) -> Launch:
    pieces = Pieces(weight, count, *map(launch.arguments.index, (FIRST_PIECE, PIECE_COUNT)))
    units = exact_quotient(launch.units, PIECE_COUNT)
    assert units is not None
    return launch._replace(units=units * count, pieces=pieces).on_pieces(0, count)


def _inputs_first(parts: list[Part], inputs: Collection[int]) -> list[Part]:
    """The copies of inputs wait only for the first looks at inputs' values, which may reject the program."""
    uploads: list[Part] = []
    others: list[Part] = []
    for part in parts:
        (uploads if isinstance(part, Copy) and part.source in inputs else others).append(part)
    looks = list(takewhile(lambda part: isinstance(part, HostCall) and part.op == "bind", others))
    return [*looks, *uploads, *others[len(looks) :]]
