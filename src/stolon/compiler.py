"""The compile half, end to end: from a model's file to a program."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from stolon.backends.cpu.target import Target
from stolon.codegen.assemble import Assembler
from stolon.codegen.cpu.driver import driver_code
from stolon.codegen.library import Library
from stolon.codegen.lowering import lower as schedule
from stolon.core.dtypes import Array
from stolon.core.source import Source
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile
from stolon.ir.graph import Graph
from stolon.passes.pipeline import optimise
from stolon.program.program import Program, Segment

Progress = Callable[[str, float], None]  # a stage, and the fraction of it that is done


@dataclass(frozen=True)
class Request:
    """Which variant of a model to build."""

    facts: Mapping[str, int]
    overridden: tuple[str, ...] = ()  # the initializers that feeds replace
    without: Collection[str] = ()  # rewrites to leave out


def optimised_graph(model: ModelFile, request: Request) -> Graph:
    signature = model.signature()
    overridden = [port for port in signature.overridable if port.name in request.overridden]
    return optimise(lower(model, [*signature.inputs, *overridden], request.facts), request.without)


def compile_model(
    source: Source, request: Request, target: Target, keep: Callable[[Array], int], progress: Progress
) -> Program:
    """`keep` stores a packed weight and returns its number."""
    progress("reading", 0)
    model = ModelFile(source)
    graph = optimised_graph(model, request)
    library = Library(target)
    assembler = Assembler(library, keep, graph.guards, lambda done: progress("packing weights", done))
    steps, outputs = assembler.assemble(schedule(graph, target))
    return Program(
        signature=model.signature(),
        overridden=request.overridden,
        guards=tuple(graph.guards[""]),
        slots=tuple(assembler.slots),
        steps=steps,
        outputs=None if graph.outputs is None else outputs,
        objects=library.objects(lambda done: progress("compiling kernels", done)),
        driver=driver_code(target),
        texts=assembler.texts,
    )


def assembly(source: Source, target: Target, pattern: str) -> str:
    """The code of the kernels whose ONNX nodes match a glob, and of what they call."""
    graph, library = optimised_graph(ModelFile(source), Request({})), Library(target)
    steps, _ = Assembler(library, lambda _: 0, graph.guards, lambda _: None).assemble(schedule(graph, target))
    launches = (launch for step in steps if isinstance(step, Segment) for launch in step.launches)
    return library.assembly(launch.kernel for launch in launches if fnmatchcase(launch.origin.name, pattern))
