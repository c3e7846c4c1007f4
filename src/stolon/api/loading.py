"""`stolon.load`."""

import weakref
from collections.abc import Iterator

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
    """
    if device != "cpu":
        raise DeviceError(f"there is no device {device!r}; the only one is 'cpu'")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_THREADS):
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    return load_for(model, runnable_targets(), threads or available_cores())


def load_for(model: ModelLike, targets: list[Target], threads: int, without: tuple[str, ...] = ()) -> Model:
    """`load`, with the choice of instruction sets and of rewrites to leave out."""
    source = open_source(model)
    programs = Programs(source, Cache(), targets, without)
    weakref.finalize(programs, source.close)
    first = next(programs.candidates({}, ()))
    pool, workspaces = ThreadPool(threads, first.program.driver), Workspaces()

    def ready(stored: Stored) -> Executable:
        executable = Executable(stored.program, stored.entry.weights, pool, workspaces)
        weakref.finalize(executable, stored.entry.close)
        return executable

    def specialise(facts: Facts, overridden: tuple[str, ...]) -> Iterator[Executable]:
        return map(ready, programs.candidates(facts, overridden))

    return Model(first.program.signature, Variants(ready(first), specialise))
