"""A model's compiled variants: taken from the cache, or compiled into it."""

import copy
import hashlib
import importlib.util
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from io import FileIO
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import llvmlite
import numpy as np

from stolon.backends.cpu.target import Target
from stolon.backends.gpu.target import Placement
from stolon.cache import Cache, Entry
from stolon.core.errors import ModelError
from stolon.core.guards import Bindings
from stolon.loading.progress import compile_progress
from stolon.program import serialise
from stolon.program.decoding import Decoding
from stolon.program.objective import Objective
from stolon.program.program import Program, Specialisation
from stolon.runtime.executor.request import Stop, never
from stolon.storage.scratch import Scratch
from stolon.storage.source import Source
from stolon.system.files import writing
from stolon.system.interrupts import allowed, deferred

if TYPE_CHECKING:
    from stolon.loading.onnx_compiler import OnnxCompiler

MOST_SEEN = 1024  # far more variants than the cache keeps of one model


@dataclass(frozen=True)
class Stored:
    program: Program
    entry: Entry  # holds the weights, and keeps them from being evicted
    is_new: bool = False  # compiled just now


class CachedPrograms(ABC):
    """Code for any of `targets` is used, and new code is made for the first."""

    def __init__(self, cache: Cache, targets: list[Target], placement: Placement) -> None:
        self._cache, self._targets, self.placement = cache, targets, placement

    @abstractmethod
    def candidates(
        self, bindings: Bindings, overridden: tuple[str, ...], stop: Stop = never
    ) -> Iterator[Stored]:
        """Variants that may serve, and last one made for `bindings`. Take them with forks excluded."""

    def of_body(self, name: str, parent: Program) -> "CachedPrograms":
        raise NotImplementedError("only a model's control flow has bodies")

    def _key(self, target: Target, *identity: object) -> str:
        key = (_compiler_digest(), target, self.placement, *identity)
        return hashlib.sha256(repr(key).encode()).hexdigest()


class Programs(CachedPrograms):
    """Those of an ONNX model."""

    def __init__(
        self,
        source: Source,
        cache: Cache,
        targets: list[Target],
        without: tuple[str, ...] = (),
        placement: Placement | None = None,
    ) -> None:
        super().__init__(cache, targets, placement or Placement())
        self.source, self._without = source, without
        self._digest = self._digest_of(source.content)
        digests: dict[str, str] = {}
        self._weight_digests = digests
        # At once, or an edit while the model compiles would store the old weights under the new digest.
        source.on_open = lambda location, file: digests.setdefault(location, cache.digest(file))
        self._seen: deque[bytes] = deque(maxlen=MOST_SEEN)
        self._specialisation = Specialisation({})
        self.objective: Objective | None = None
        self.decoding: Decoding | None = None

    @property
    def name(self) -> str:
        content = self.source.content
        return Path(str(content.name)).stem if isinstance(content, FileIO) else f"model-{self._digest[:8]}"

    def has_the_model_of(self, other: "Programs") -> bool:
        is_compiled_alike = (self._targets, self.placement) == (other._targets, other.placement)
        return (
            self._digest == other._digest and is_compiled_alike and other._has_weights(self._weight_digests)
        )

    def model_digest(self) -> str:
        """Of the model's file, and of all the files of weights that have been opened."""
        digests = [self._digest, *map(self._weights_digest, sorted(self.source.weight_files))]
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()

    def copy_source(self) -> None:
        """So that its files may be overwritten. All files of weights must have been opened."""
        self.model_digest()
        with writing(self._cache.folder):
            self.source.keep_copies(self._cache.folder)
        self.check_unchanged(copied_too=True)

    def of_objective(self, objective: Objective) -> "Programs":
        """The variants of one of a trainer's programs."""
        steps = copy.copy(self)
        steps._seen, steps.objective = deque(maxlen=MOST_SEEN), objective
        return steps

    def of_body(self, name: str, parent: Program) -> "Programs":
        """The variants of a branch's or a loop's body."""
        body = copy.copy(self)
        body._seen = deque(maxlen=MOST_SEEN)
        body._specialisation = Specialisation({}, body=name, parent=parent.specialisation)
        return body

    def candidates(
        self,
        bindings: Bindings,
        overridden: tuple[str, ...],
        stop: Stop = never,
        parents_compiler: "OnnxCompiler | None" = None,
    ) -> Iterator[Stored]:
        """The cached variants that were not yielded before, and then a new one, made with `bindings`.

        Take them with forks excluded. `stop` may end a wait for whoever else compiles this model.
        """
        target = self._targets[0]
        specialisation = self._specialisation._replace(bindings=bindings, overridden=overridden)
        while True:
            yield from self._cached()
            with self._cache.compiling(self._family(target), stop):
                if not any(self._unseen(target)):  # another process may have got here first
                    compiler = parents_compiler or self._new_compiler()
                    stored = self._compile(compiler, specialisation)
                    break
        for name in stored.program.bodies:
            next(self.of_body(name, stored.program).candidates({}, (), stop, compiler)).entry.close()
        scratch = compiler.scratch
        del compiler  # and the parsed model with it, however long this generator lives
        if parents_compiler is None:
            scratch.sweep()
        yield stored

    def _cached(self) -> Iterator[Stored]:
        """Each counts as seen only once it is taken, since the caller stops at the first that serves."""
        for stored in chain.from_iterable(map(self._unseen, self._targets)):
            self._seen.append(_fingerprint(stored.entry))
            yield stored

    def _unseen(self, target: Target) -> Iterator[Stored]:
        for entry in self._cache.newest_first(self._family(target)):
            if _fingerprint(entry) not in self._seen:
                weight_digests, program = serialise.loads(entry.payload)
                if self._has_weights(weight_digests):
                    yield Stored(program, entry)

    def _new_compiler(self) -> "OnnxCompiler":
        from stolon.loading.onnx_compiler import OnnxCompiler  # a warm start does without onnx

        self.check_unchanged()
        scratch = Scratch(self._cache.folder)
        with allowed():
            return OnnxCompiler(
                self.source, self._without, scratch, self.objective, self.placement, self.decoding
            )

    def _compile(self, compiler: "OnnxCompiler", specialisation: Specialisation) -> Stored:
        source, target = self.source, self._targets[0]
        with self._cache.writer(self._family(target)) as writer, compile_progress(str(source)) as progress:
            whole = deferred()
            with allowed():  # a compiler that is dropped leaves nothing behind
                program = compiler.compile(specialisation, target, whole(writer.add), whole(progress))
            self.check_unchanged()
            weight_digests = {location: self._weights_digest(location) for location in source.weight_files}
            entry = writer.commit(serialise.dumps((weight_digests, program)))
        self._seen.append(_fingerprint(entry))
        return Stored(program, entry, is_new=True)

    def check_unchanged(self, *, copied_too: bool = False) -> None:
        weights = [(self.source.weights_file(at), digest) for at, digest in self._weight_digests.items()]
        for content, digest in [(self.source.content, self._digest), *weights]:
            if not isinstance(content, FileIO) or (self.source.is_copied(content) and not copied_too):
                continue
            if self._cache.digest(content) != digest:
                raise ModelError(f"{content.name} was overwritten while the model was in use; load it again")

    def _family(self, target: Target) -> str:
        edits = self._without, self.objective, self.decoding
        return self._key(target, self._digest, self._specialisation.body, *edits)

    def _has_weights(self, digests: dict[str, str]) -> bool:
        return all(self._weights_digest(location) == digest for location, digest in digests.items())

    def _weights_digest(self, location: str) -> str:
        file = self.source.weights_file(location)
        if location not in self._weight_digests:
            self._weight_digests[location] = self._digest_of(file)
        return self._weight_digests[location]

    def _digest_of(self, content: FileIO | bytes) -> str:
        if isinstance(content, bytes):
            return hashlib.sha256(content).hexdigest()
        with allowed():
            return self._cache.digest(content)


def _fingerprint(entry: Entry) -> bytes:
    return hashlib.sha256(entry.payload).digest()


@cache
def _compiler_digest() -> str:
    """Covers Stolon's own source, and the versions of all that shapes its output."""
    onnx = importlib.util.find_spec("onnx")  # its version, without the second that importing it takes
    installed = Path(onnx.origin).parents[1].glob("onnx*.dist-info") if onnx and onnx.origin else ()
    onnx_versions = sorted(path.name for path in installed if path.name.startswith(("onnx-", "onnx_weekly-")))
    layout = tuple.__basicsize__, object.__basicsize__
    digest = hashlib.sha256(repr((llvmlite.__version__, np.__version__, onnx_versions, layout)).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
