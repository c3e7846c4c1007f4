"""What the command line needs beyond loading and running."""

from collections import defaultdict
from contextlib import closing
from operator import attrgetter

from stolon.api.model import Model
from stolon.backends.cpu.target import host_target, named_target, runnable_targets
from stolon.backends.gpu.target import Placement
from stolon.cache import Cache
from stolon.cli.options import LoadOptions
from stolon.core.errors import InputError
from stolon.loading.fallbacks import FallbackPolicy
from stolon.loading.likely_variants import compile_likely_variants
from stolon.loading.linking import link, new_shared, programs_for
from stolon.loading.programs import Programs
from stolon.loading.sources import ModelLike, open_source
from stolon.observe.report import Arena, KernelTime, PlacedBuffer
from stolon.program.printer import render_steps
from stolon.program.program import Address, Specialisation
from stolon.runtime.calls.feeds import Feeds
from stolon.runtime.calls.profiles import tracing
from stolon.system import forks

_seconds = attrgetter("seconds")


def precompile(
    model: ModelLike,
    *,
    placement: Placement | None = None,
    target: str | None = None,
    fallback: bool = True,
    precision: str = "exact",
) -> None:
    """Fill the cache with a model's likely variants, for this processor or a level such as `x86-64-v3`."""
    with closing(open_source(model)) as source, forks.excluded():
        processor = named_target(target) if target else host_target().at_precision(precision)
        first = compile_likely_variants(Programs(source, Cache(), [processor], (), placement))
    FallbackPolicy(fallback).review(first.fallback_ops)


def load_for(model: ModelLike, target: str, options: LoadOptions) -> Model:
    """With only code for that level, so that its runs compile what such a processor would."""
    if (level := named_target(target)) not in runnable_targets():
        raise InputError(f"sample inputs are run, and this processor cannot run code for {target}")
    shared = new_shared(options.device, options.threads, options.memory_limit, None)
    programs = programs_for(model, shared, options.keywords()["placement"], options.precision, [level])
    return Model(link(programs, programs.name, shared, options.fallback), on_close=shared.close)


def show_launches(model: ModelLike, placement: Placement, precision: str) -> str:
    with closing(open_source(model)) as source, forks.excluded():
        programs = Programs(source, Cache(), [host_target().at_precision(precision)], (), placement)
        stored = next(programs.candidates({}, ()))
        stored.entry.close()
    FallbackPolicy(allowed=True).review(stored.program.fallback_ops)
    return render_steps(stored.program)


def show_ir(model: ModelLike) -> str:
    from stolon.ir.printer import render
    from stolon.loading.onnx_compiler import OnnxCompiler

    with closing(open_source(model)) as source:
        return render(OnnxCompiler(source).graph(Specialisation({})))


def show_assembly(
    model: ModelLike, pattern: str, placement: Placement | None = None, precision: str = "exact"
) -> str:
    from stolon.loading.onnx_compiler import OnnxCompiler

    with closing(open_source(model)) as source:
        compiler = OnnxCompiler(source, placement=placement)
        return compiler.assembly(host_target().at_precision(precision), pattern)


def time_kernels(model: Model, feeds: Feeds, runs: int) -> list[KernelTime]:
    """Each kernel's median time in a run, the slowest first. A first run, which warms up, is not counted."""
    model.run(feeds)
    samples: defaultdict[tuple[str, str, str], list[KernelTime]] = defaultdict(list)
    for _ in range(runs):
        with tracing() as trace:
            model.run(feeds)
        spans = defaultdict(list)
        for event in trace.events:
            if event.get("cat") == "kernel":
                spans[event["name"], event["args"]["operator"], event["args"]["kernel"]].append(event)
        for key, calls in spans.items():
            seconds, flops = sum(x["dur"] for x in calls) / 1e6, sum(x["args"]["flops"] for x in calls)
            samples[key].append(KernelTime(*key, len(calls), seconds, flops))
    typical = (sorted(each, key=_seconds)[len(each) // 2] for each in samples.values())
    return sorted(typical, key=_seconds, reverse=True)


def memory_plans(model: Model) -> list[Arena]:
    """The arena of each segment that has run, bodies included. Only a run knows sizes that depend on data."""
    arenas = []
    for part in model._variants().latest.with_bodies():
        for table in part.tables_in_use:
            if (placements := table.placements()) is None:
                continue
            launches = table.segment.launches
            nodes = [launch.origin.name for launch in launches]
            writers = {
                argument.slot: (launch.origin.name, launch.origin.op_type, launch.family)
                for launch in reversed(launches)
                for argument in launch.arguments
                if isinstance(argument, Address)
            }
            buffers = [
                PlacedBuffer(*writers[slot], first, last, offset, size)
                for (slot, first, last), offset, size in placements
                if size
            ]
            arenas.append(Arena(nodes, buffers, bool(part.program.specialisation.body)))
    return arenas
