"""Picks, for each run, a variant of the model whose guards hold, and has one built if there is none."""

import threading
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from stolon.core.dtypes import Array
from stolon.core.errors import MemoryLimitError, ModelError
from stolon.core.guards import Bindings, Guard, GuardFailed, check, first_broken, observe_type
from stolon.core.memo import Memo
from stolon.runtime.executor.executable import Executable
from stolon.runtime.executor.request import Prepared, Request, Stop, never
from stolon.system import forks
from stolon.system.waits import holding

MOST_VARIANTS = 64
MOST_ATTEMPTS = 256
KEPT_SHAPES = 1024
_shape_of = attrgetter("shape")

Specialise = Callable[[Bindings, tuple[str, ...], Stop, Sequence[Executable]], Iterable[Executable]]


class Variants:
    """`specialise(bindings, overridden, stop, loaded)` yields the other cached variants, and last a new one.

    `fixed_types` says that the inputs' types are the same in every run, so that only shapes need a look.
    """

    def __init__(
        self,
        specialise: Specialise,
        first: Executable | None = None,
        *,
        fixed_types: bool = False,
        check_shapes: Callable[[Sequence[Array], tuple[str, ...]], None] = lambda inputs, overridden: None,
    ) -> None:
        self._executables = [first] if first else []
        self._specialise, self._fixed_types, self._check_shapes = specialise, fixed_types, check_shapes
        self._chosen: Memo[object, tuple[Executable, Prepared]] = Memo(KEPT_SHAPES)
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._loading = threading.Lock()

    @property
    def latest(self) -> Executable:
        return self.loaded(never)[0]

    def loaded(self, stop: Stop) -> Sequence[Executable]:
        """One at least, and the latest first."""
        if not self._executables:
            self._load({}, (), lambda _: True, stop)
        return self._executables

    def run(self, inputs: Sequence[Array], overridden: tuple[str, ...], request: Request) -> list[Array]:
        key: object = (overridden, *map(_shape_of, inputs))
        if not self._fixed_types:
            key = (key, *[array.dtype for array in inputs])
        if (chosen := self._chosen.find(key)) is None:
            chosen = self._remember(key, *self.choose_for(inputs, overridden, request.stop))
        failed: list[Executable] = []
        while len(failed) < MOST_ATTEMPTS:
            executable, run = chosen  # from `Executable.prepare`, and most often a `Direct.run`
            try:
                return run(inputs, request)
            except (MemoryError, OverflowError) as error:
                raise MemoryLimitError(f"these inputs need more memory than there is: {error}") from error
            except GuardFailed as failure:  # a size or a value that depends on data was not as assumed
                failed.append(executable)
                other = self.choose(failure.bindings, overridden, failed, request.stop)
                chosen = self._remember(key, other, describe(inputs))
        raise ModelError(f"the model's sizes did not settle in {MOST_ATTEMPTS} compilations")

    def choose_for(
        self, inputs: Sequence[Array], overridden: tuple[str, ...], stop: Stop
    ) -> tuple[Executable, Bindings]:
        """As far as the inputs' shapes tell."""
        self._check_shapes(inputs, overridden)
        return self.choose(bindings := describe(inputs), overridden, stop=stop), bindings

    def forget_shapes(self) -> None:
        self._chosen.clear()

    def choose(
        self,
        bindings: Bindings,
        overridden: tuple[str, ...],
        failed: Sequence[Executable] = (),
        stop: Stop = never,
    ) -> Executable:
        broken: dict[Executable, Guard | None] = {}

        def serves(executable: Executable) -> bool:
            """True as well if it would refuse the input as wrong."""
            if executable.program.specialisation.overridden != overridden or executable in failed:
                return False
            guard = broken[executable] = first_broken(executable.program.all_guards, bindings)
            return guard is None or guard.error is not None

        found = next(filter(serves, self._executables), None)
        chosen = found or self._load(bindings, overridden, serves, stop)
        if broken.get(chosen, True):
            check(chosen.program.guards, bindings)
        return chosen

    def _load(
        self,
        bindings: Bindings,
        overridden: tuple[str, ...],
        serves: Callable[[Executable], bool],
        stop: Stop,
    ) -> Executable:
        with forks.excluded(stop), holding(self._loading, stop):
            if found := next(filter(serves, self._executables), None):  # threads that miss together load once
                return found
            for executable in self._specialise(bindings, overridden, stop, self._executables):
                # Whole programs go first: the others only gather bindings.
                loaded = sorted([executable, *self._executables], key=lambda x: x.program.outputs is None)
                self._executables = loaded[:MOST_VARIANTS]
                if len(loaded) > MOST_VARIANTS:
                    self.forget_shapes()  # or they would keep the one that was dropped, and its files
                if serves(executable):
                    break
            return executable

    def _remember(
        self, key: object, executable: Executable, bindings: Bindings
    ) -> tuple[Executable, Prepared]:
        return self._chosen.keep(key, (executable, executable.prepare(bindings)))


def describe(inputs: Sequence[Array]) -> Bindings:
    bindings: Bindings = {}
    for index, array in enumerate(inputs):
        observe_type(bindings, f"in{index}", array)
    return bindings
