"""The compile half: a graph in, a program out. Frontends make graphs of ONNX models and of functions."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import closing
from fnmatch import fnmatchcase

from stolon.backends.cpu.target import Target
from stolon.backends.gpu.target import Placement
from stolon.codegen.cpu.backend import CpuBackend
from stolon.codegen.cpu.driver import driver_code
from stolon.codegen.gpu.backend import GpuBackend
from stolon.codegen.schedule.assemble import Assembler
from stolon.codegen.schedule.backend import Backend
from stolon.codegen.schedule.lowering import lower as schedule
from stolon.core.dtypes import Array
from stolon.core.ports import Signature
from stolon.ir.graph import Graph
from stolon.passes.independence import independent_dimensions
from stolon.passes.pipeline import optimise
from stolon.program.program import CPU, Program, Segment, Specialisation
from stolon.system.cores import available_cores
from stolon.system.interrupts import allowed, deferred

MOST_THREADS = 8  # one thread writes the kernels, and could keep no more than these busy

Progress = Callable[[str, float], None]  # a stage, and the fraction of it that is done


def compile_graph(
    graph: Graph,
    signature: Signature,
    target: Target,
    placement: Placement,
    keep: Callable[[Array], int],
    progress: Progress,
    without: Collection[str] = (),
    *,
    sliceable: bool = False,
) -> Program:
    """`keep` stores a packed weight and returns its number. `without` names rewrites to leave out.

    A `sliceable` program lists the dimensions along which a memory limit may run it in slices.
    """
    graph, gpus = optimise(graph, without), _gpus(placement)
    cpu = CpuBackend(target, min(available_cores(), MOST_THREADS) - 1)
    assembler = Assembler(graph, keep, progress)
    with deferred(), closing(cpu), allowed():
        steps, outputs = assembler.assemble(schedule(graph, placement, {CPU: cpu, **gpus}))
        independent = independent_dimensions(graph) if sliceable else ()
        used = {step.device for step in steps if isinstance(step, Segment)}
        gpu_code = {name: gpu.code() for name, gpu in gpus.items() if name in used}
        driver = driver_code(target)
        objects = cpu.objects(lambda done: progress("compiling kernels", done))
    return Program(
        signature=signature,
        specialisation=Specialisation(dict(graph.bindings)),
        fallback_ops=(),
        guards=tuple(graph.guards[""]),
        slots=tuple(assembler.slots),
        steps=steps,
        outputs=None if graph.outputs is None else outputs,
        objects=objects,
        driver=driver,
        texts=assembler.texts,
        independent=independent,
        gpu_code=gpu_code,
        donations=assembler.donations,
    )


def assembly(graph: Graph, target: Target, placement: Placement, pattern: str) -> str:
    """The code of an optimised graph's kernels whose origins match a glob, and of what they call."""
    backends: dict[str, Backend] = {CPU: CpuBackend(target), **_gpus(placement)}
    assembler = Assembler(graph, lambda _: 0, lambda *_: None)
    steps, _ = assembler.assemble(schedule(graph, placement, backends))
    names: defaultdict[str, list[str]] = defaultdict(list)
    for segment in (step for step in steps if isinstance(step, Segment)):
        names[segment.device] += (x.kernel for x in segment.launches if fnmatchcase(x.origin.name, pattern))
    return "\n".join(backends[device].listing(kernels) for device, kernels in names.items())


def _gpus(placement: Placement) -> dict[str, GpuBackend]:
    return {name: GpuBackend(name, target) for name, target in placement.gpus}
