"""`stolon.load`."""

import weakref
from collections.abc import Iterator
from functools import partial

from stolon.api.fallbacks import FallbackPolicy
from stolon.api.model import Model
from stolon.api.programs import Programs, Stored
from stolon.api.sources import ModelLike, open_source
from stolon.backends.cpu.target import Target, runnable_targets
from stolon.backends.cpu.threads import ThreadPool, available_cores
from stolon.cache import Cache
from stolon.core.errors import DeviceError, InputError
from stolon.core.guards import Facts
from stolon.memory.workspaces import Workspaces
from stolon.runtime.executable import Executable
from stolon.runtime.variants import Variants

MOST_THREADS = 1024


def load(
    model: ModelLike, *, device: str = "cpu", threads: int | None = None, fallback: bool = True
) -> Model:
    """Compile a model, or take it from the cache.

    `model` is a path, bytes, an `onnx.ModelProto` or `"hf://owner/repository/file.onnx"`.
    `threads` defaults to the cores that the process may use, and never changes a result.
    If the model needs ONNX's reference evaluator, `fallback=True` warns and `fallback=False` refuses.
    """
    if device != "cpu":
        raise DeviceError(f"there is no device {device!r}; the only one is 'cpu'")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_THREADS):
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    return load_for(model, runnable_targets(), threads or available_cores(), fallback=fallback)


def load_for(
    model: ModelLike,
    targets: list[Target],
    threads: int,
    without: tuple[str, ...] = (),
    fallback: bool = True,
) -> Model:
    """`load`, with the choice of instruction sets and of rewrites to leave out."""
    source = open_source(model)
    programs = Programs(source, Cache(), targets, without)
    weakref.finalize(programs, source.close)
    first = next(programs.candidates({}, ()))
    linker = _Linker(ThreadPool(threads, first.program.driver), FallbackPolicy(fallback))
    signature = first.program.signature
    fixed_types = not any(port.containers for port in signature.inputs)
    variants = Variants(
        partial(linker.specialise, programs), linker.link(programs, first), fixed_types=fixed_types
    )
    return Model(signature, variants)


class _Linker:
    """Makes a model's stored programs ready to run. They share threads, workspaces and bodies."""

    def __init__(self, pool: ThreadPool, policy: FallbackPolicy) -> None:
        self._pool, self._policy, self._workspaces = pool, policy, Workspaces()
        self._bodies: weakref.WeakValueDictionary[str, Variants] = weakref.WeakValueDictionary()

    def specialise(
        self, programs: Programs, facts: Facts, overridden: tuple[str, ...]
    ) -> Iterator[Executable]:
        return map(partial(self.link, programs), programs.candidates(facts, overridden))

    def link(self, programs: Programs, stored: Stored) -> Executable:
        program = stored.program
        bodies = {
            name: self._bodies.setdefault(
                name, Variants(partial(self.specialise, programs.of_body(name, program)))
            )
            for name in program.bodies
        }
        executable = Executable(program, stored.entry.weights, self._pool, self._workspaces, bodies)
        weakref.finalize(executable, stored.entry.close)
        self._policy.review(program.fallback_ops)
        return executable
