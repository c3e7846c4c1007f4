"""What the command line needs beyond loading and running."""

from contextlib import closing

from stolon.api.programs import Programs
from stolon.api.sources import ModelLike, open_source
from stolon.backends.cpu.target import host_target, named_target
from stolon.cache import Cache


def precompile(model: ModelLike, *, target: str | None = None, fallback: bool = True) -> None:
    """Fill the cache, for this processor or for every one of a level such as `x86-64-v3`."""
    with closing(open_source(model)) as source:
        programs = Programs(source, Cache(), [named_target(target) if target else host_target()])
        next(programs.candidates({}, ())).entry.close()


def show_ir(model: ModelLike) -> str:
    from stolon import compiler
    from stolon.frontend.model_file import ModelFile
    from stolon.ir.printer import render

    with closing(open_source(model)) as source:
        return render(compiler.optimised_graph(ModelFile(source), compiler.Request({})))


def show_assembly(model: ModelLike, pattern: str) -> str:
    from stolon import compiler

    with closing(open_source(model)) as source:
        return compiler.assembly(source, host_target(), pattern)
