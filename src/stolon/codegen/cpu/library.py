"""The distinct functions of one program."""

from collections.abc import Callable, Iterable

from stolon.backends.cpu.target import Target
from stolon.codegen.cpu.kernel import Kernel
from stolon.codegen.llvm import machine
from stolon.codegen.llvm.function import Function, Unit

LINES_PER_OBJECT = 6000  # enough to spread LLVM's fixed cost, few enough to show progress


class Library:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.units: dict[str, Unit] = {}
        self._names: dict[str, str] = {}

    def add(self, kernel: Kernel) -> str:
        """The name of the kernel, which it shares with any equal one."""
        text = kernel.finish("").definition
        if text not in self._names:
            name = self._names[text] = f"{kernel.family}_{len(self._names)}"
            self.units[name] = kernel.finish(name)
            for helper, (arity, define) in kernel.helpers.items():
                if helper not in self.units:
                    function = Function(self.target, arity)
                    define(function)
                    self.units[helper] = function.finish(helper)
        return self._names[text]

    def assembly(self, names: Iterable[str]) -> str:
        kernels = [self.units[name] for name in dict.fromkeys(names)]
        helpers = {
            name: self.units[name] for unit in kernels for name in unit.declarations if name in self.units
        }
        return machine.assembly([*kernels, *helpers.values()], self.target)

    def objects(self, progress: Callable[[float], None]) -> tuple[bytes, ...]:
        batches: list[list[Unit]] = []
        room = 0
        for unit in self.units.values():
            if room <= 0:
                batches.append([])
                room = LINES_PER_OBJECT
            batches[-1].append(unit)
            room -= unit.definition.count("\n")
        objects = []
        for batch in batches:
            objects.append(machine.object_code(batch, self.target))
            progress(len(objects) / len(batches))
        return tuple(objects)
