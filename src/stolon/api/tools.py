"""What the command line needs beyond loading and running."""

from contextlib import closing

from stolon.api.fallbacks import FallbackPolicy
from stolon.api.programs import Programs
from stolon.api.sources import ModelLike, open_source
from stolon.backends.cpu.target import host_target, named_target
from stolon.cache import Cache
from stolon.program.program import Recipe


def precompile(model: ModelLike, *, target: str | None = None, fallback: bool = True) -> None:
    """Fill the cache, for this processor or for every one of a level such as `x86-64-v3`."""
    with closing(open_source(model)) as source:
        programs = Programs(source, Cache(), [named_target(target) if target else host_target()])
        stored = next(programs.candidates({}, ()))
        stored.entry.close()
    FallbackPolicy(fallback).review(stored.program.fallback_ops)


def show_ir(model: ModelLike) -> str:
    from stolon.compiler import Compiler
    from stolon.ir.printer import render

    with closing(open_source(model)) as source:
        return render(Compiler(source).graph(Recipe({})))


def show_assembly(model: ModelLike, pattern: str) -> str:
    from stolon.compiler import Compiler

    with closing(open_source(model)) as source:
        return Compiler(source).assembly(host_target(), pattern)
