"""Writes the kernels of a schedule, numbers its buffers, and groups its launches into segments."""

from collections.abc import Callable, Iterable

import numpy as np

from stolon.codegen.cpu.kernel import Kernel
from stolon.codegen.lazy import Lazy
from stolon.codegen.library import Library
from stolon.codegen.lowering import Lowered
from stolon.codegen.schedule import HostStep, KernelStep
from stolon.codegen.terms import Buffer
from stolon.core.dims import Dim
from stolon.core.dtypes import Array
from stolon.core.guards import Guard
from stolon.program.program import Address, HostCall, Launch, Lifetime, Operand, Segment, Slot, Step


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
        parts: list[HostCall | list[tuple[Launch, Dim]]] = []
        for done, step in enumerate(lowered.steps):
            self.progress(done / len(lowered.steps))
            if isinstance(step, HostStep):
                parts.append(self._host_call(step))
            elif parts and isinstance(parts[-1], list):
                parts[-1].append(self._launch(step))
            else:
                parts.append([self._launch(step)])
        outputs = tuple(map(self._operand, lowered.outputs))

        last_part = {}
        for index, part in enumerate(parts):
            used = part.reads if isinstance(part, HostCall) else _lifetimes(launch for launch, _ in part)
            last_part.update(dict.fromkeys(used, index))
        last_part.update(dict.fromkeys((output.slot for output in outputs), len(parts)))

        result: list[Step] = []
        for index, part in enumerate(parts):
            if isinstance(part, HostCall):
                result.append(part)
            else:
                outliving = {slot for slot in _lifetimes(x for x, _ in part) if last_part[slot] > index}
                result.append(self._segment(part, existing, outliving))
            existing.update(result[-1].creates)
        return tuple(result), outputs

    def _segment(self, run: list[tuple[Launch, Dim]], existing: set[int], outliving: set[int]) -> Segment:
        launches = tuple(launch for launch, _ in run)
        used = [life for life in _lifetimes(launches).values() if self.slots[life.slot].weight is None]
        new = [life for life in used if life.slot not in existing]
        return Segment(
            launches,
            scratch=tuple(dict.fromkeys(scratch for _, scratch in run)),
            temporaries=tuple(life for life in new if life.slot not in outliving),
            reads=tuple(life.slot for life in used if life.slot in existing),
            creates=tuple(life.slot for life in new if life.slot in outliving),
        )

    def _launch(self, step: KernelStep) -> tuple[Launch, Dim]:
        k = Kernel(self.library.target, step.family)
        step.write(k)
        arguments = tuple(Address(self._slot(x)) if isinstance(x, Buffer) else x for x in k.arguments)
        launch = Launch(
            self.library.add(k),
            step.family,
            k.units,
            k.grain,
            arguments,
            step.origin,
            k.flops,
            tuple(k.checks),
        )
        return launch, k.scratch_bytes

    def _host_call(self, step: HostStep) -> HostCall:
        node = step.node
        operands, results = tuple(map(self._operand, step.operands)), tuple(map(self._slot, step.results))
        guards = () if node.label is None else tuple(self.guards[node.label])
        return HostCall(node.op, node.attrs, operands, results, node.origin, node.label, guards)

    def _operand(self, value: Lazy) -> Operand:
        return Operand(self._slot(value.buffer), value.shape)

    def _slot(self, buffer: Buffer) -> int:
        if buffer not in self._numbers:
            number = self._numbers[buffer] = len(self.slots)
            weight = None
            if buffer.contents is not None or buffer.count == 0:  # no kernel writes an empty tensor
                contents = buffer.contents() if buffer.contents else np.empty(0, buffer.dtype)
                if buffer.dtype.hasobject:
                    self.texts[number] = tuple(contents.flat)
                else:
                    weight = self.keep(contents)
            self.slots.append(Slot(buffer.dtype, buffer.count, weight))
        return self._numbers[buffer]


def _lifetimes(launches: Iterable[Launch]) -> dict[int, Lifetime]:
    lives: dict[int, Lifetime] = {}
    for position, launch in enumerate(launches):
        for slot in (argument.slot for argument in launch.arguments if isinstance(argument, Address)):
            lives[slot] = Lifetime(slot, lives[slot].first if slot in lives else position, position)
    return lives
