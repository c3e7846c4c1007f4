"""The list of kernels in the making, and the choice of where each result lies in memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import Lazy, reshape_groups, typical
from stolon.codegen.expressions.terms import Buffer, accesses, varies_along
from stolon.codegen.schedule.backend import Backend
from stolon.core.dims import Dim, Shape, minimum, product
from stolon.core.dtypes import Array, DType, is_native
from stolon.ir.graph import Node
from stolon.ir.origin import Origin


class KernelStep(NamedTuple):
    family: str
    write: Callable[[Any], None]  # takes the back end's builder
    origin: Origin
    backend: Backend
    # What `write` is made of, so that a back end can join kernels.
    parts: tuple[Any, Any] | None = None  # one that was deferred, and its epilogue
    work: Assignment | None = None  # or elementwise work


class HostStep(NamedTuple):
    node: Node
    operands: list[Lazy]
    results: list[Buffer]
    device: str  # of its tensors


class RepeatStep(NamedTuple):
    times: Dim
    body: list[KernelStep]


Step: TypeAlias = KernelStep | HostStep | RepeatStep


class TableLookup(NamedTuple):
    """What a launch of the family `LOOKUP` does."""

    table: Lazy
    indices: Buffer
    result: Buffer


class PackedTable(NamedTuple):
    """Constants that a matmul keeps in its `panels`, as [panel][element of a column][column of the panel].

    Read as `dtype`, a column is blocks of `pitch` elements, each of which has its values from `start` on.
    """

    values: Callable[[], Array]
    shape: tuple[int, int, int]  # of those: [columns, blocks, values of a block]
    panels: Buffer
    width: int  # the columns in a panel
    dtype: DType
    pitch: int
    start: int = 0


class _Deferred(NamedTuple):
    """A kernel that makes a matrix. It waits to see what is done with that, and then does it too."""

    family: str
    write: Callable[[Any, Any], None]  # takes the back end's builder and epilogue
    origin: Origin
    backend: Backend
    rows: Dim
    columns: Dim
    position: int


class Schedule:
    """`backend` and `origin` are those of the node that is being lowered.

    A buffer belongs to no device here. The assembler copies one that is read away from where it was written.
    """

    def __init__(self, backend: Backend, *, repeated: bool = False) -> None:
        self.backend, self.repeated = backend, repeated
        self.steps: list[Step] = []
        self.origin = Origin("", "")
        self.lookups: dict[int, TableLookup] = {}  # by their places in `steps`
        self.lookup_indices: dict[Lazy, Lazy] = {}  # each with its dense form
        self.rounded: dict[tuple[Lazy, int], Lazy] = {}  # left operands in bfloat16, by their depth's axis
        self.packed_tables: list[PackedTable] = []
        self._deferred: dict[Buffer, _Deferred] = {}
        self._fused: set[Buffer] = set()  # deferred, but run once already: the next reader stores them
        self._positions = itertools.count()

    def launch(self, family: str, write: Callable[..., None], *arguments: object) -> None:
        """The kernel is written later, by `write(kernel, *arguments)`."""
        self.steps.append(KernelStep(family, lambda k: write(k, *arguments), self.origin, self.backend))

    def defer(self, family: str, write: Callable[[Any, Any], None], dtype: DType, shape: Shape) -> Lazy:
        """The dense result of a kernel that makes a matrix, whose columns are the last axis of `shape`."""
        result, rows = Lazy.empty(dtype, shape), product(shape[:-1])
        self._deferred[result.buffer] = _Deferred(
            family, write, self.origin, self.backend, rows, shape[-1], next(self._positions)
        )
        return result

    def awaited(self, value: Lazy) -> list[Buffer]:
        """The deferred results that `value` reads."""
        return list(dict.fromkeys(a.buffer for a in accesses(value.term) if a.buffer in self._deferred))

    def settled(self, value: Lazy) -> Lazy:
        """`value`, which may now be computed in any kernel."""
        for buffer in self.awaited(value):
            self._flush(buffer)
        return value

    def assign(self, value: Lazy, destination: Lazy) -> None:
        """Launch what writes `value` to `destination`."""
        if 0 in value.shape:
            return
        work, awaited = Assignment.of(value, destination), self.awaited(value)
        for buffer in sorted(awaited, key=lambda buffer: -self._deferred[buffer].position):
            if buffer not in self._fused and (fused := self._as_epilogue(work, buffer)):
                self._fused.add(buffer)
                for other in awaited:
                    if other is not buffer:
                        self._flush(other)
                self._run(buffer, fused)
                return
        self.settled(value)
        self.compute(work)

    def compute(self, work: Assignment) -> None:
        """Launch work that awaits nothing."""
        if work.pair.sweep:
            self.backend.reduction(self.launch, work)
        else:
            write = self.backend.pointwise
            self.steps.append(
                KernelStep("pointwise", lambda k: write(k, work), self.origin, self.backend, work=work)
            )

    def store(self, value: Lazy, *, inner: int | None = None) -> Lazy:
        """`value` in memory, contiguous along `inner` if that is given. A broadcast stays one."""
        if inner is not None and value.shape[inner] == 1:
            inner = None
        if value.is_stored and (inner is None or value.access.strides[inner] == 1):
            return self.settled(value)
        return self._copy(value, inner)

    def store_for_one(self, value: Lazy, *, inner: int | None = None) -> tuple[Lazy, bool]:
        """As `store` does. It also says whether that memory is new, so that only the caller knows of it."""
        is_whole = value.is_stored and product(value.shape) == value.buffer.count
        if is_whole and self.awaited(value) and value.buffer not in self._fused:
            return self._copy(value, inner), True  # which its kernel writes directly
        stored = self.store(value, inner=inner)
        return stored, not value.is_stored or stored.buffer is not value.buffer

    def store_for_export(self, value: Lazy) -> Lazy:
        """`value` in a buffer that holds nothing more, since buffers go to other devices whole."""
        value = self.store(value)
        used = product(
            size for size, step in zip(value.shape, value.access.strides, strict=True) if step != 0
        )
        is_part = value.buffer.contents is None and typical(used) < typical(value.buffer.count)
        return self._copy(value, None) if is_part else value

    def store_for(self, value: Lazy, order: Sequence[int] | None) -> Lazy:
        """`value` in memory, with its axes in `order` if an epilogue can put them so at no cost."""
        varies = all(size == 1 or varies_along(value.term, axis) for axis, size in enumerate(value.shape))
        if order and varies and self.awaited(value) and order[-1] == value.natural_order()[-1]:
            return self.arrange(value, order)
        return self.store(value)

    def dense(self, value: Lazy) -> Lazy:
        """`value` as the whole of a buffer, in C order."""
        if not is_native(value.dtype):  # it is, though only a guard may say so, and no kernel may copy it
            return value
        return self.settled(value) if value.is_dense() else self.arrange(value, range(len(value.shape)))

    def arrange(self, value: Lazy, order: Sequence[int]) -> Lazy:
        """A copy of `value` whose axes lie in `order`, outermost first."""
        contents = (lambda: value.array().transpose(order)) if value.is_constant else None
        destination = Lazy.dense(Buffer(value.dtype, product(value.shape), contents), value.shape, order)
        if contents is None:
            self.assign(self._ready_for(value, order), destination)
        return destination

    def reshape(self, value: Lazy, shape: Shape) -> Lazy:
        if value.sweep:
            value = self.store(value)
        if (viewed := value.reshape(shape)) is None:
            # Axes that merge must be neighbours; otherwise the layout stays as it is.
            natural = value.natural_order()
            groups = sorted(
                (old for old, _ in reshape_groups(value.shape, shape) if old),
                key=lambda old: natural.index(old[-1]),
            )
            ones = [axis for axis, size in enumerate(value.shape) if size == 1]
            viewed = self.arrange(value, [*ones, *itertools.chain(*groups)]).reshape(shape)
        assert viewed is not None
        return viewed

    def _copy(self, value: Lazy, inner: int | None) -> Lazy:
        order = value.natural_order()
        if inner is not None:
            order.append(order.pop(order.index(inner % len(order))))
        kept = [
            size == 1 or bool(value.sweep) or varies_along(value.term, axis)
            for axis, size in enumerate(value.shape)
        ]
        if inner is not None:
            kept[inner] = True
        # One copy along a repeated axis, or none if that is empty: the other sizes then promise nothing.
        once = tuple(size if keep else minimum(size, 1) for size, keep in zip(value.shape, kept, strict=True))
        stored = self.arrange(value.broadcast(once), sorted(order, key=kept.__getitem__))
        for axis in (axis for axis, keep in enumerate(kept) if not keep):
            stored = stored.narrow(axis, 0, 1)
        return stored.broadcast(value.shape)

    def _ready_for(self, value: Lazy, order: Sequence[int]) -> Lazy:
        """Reductions, epilogues and interpolations are best done along their own contiguous axis first."""
        taps = sum(len(access.lookups) > 1 and 1 in access.strides for access in accesses(value.term))
        if value.is_stored or not (value.sweep or self.awaited(value) or taps > 1):
            return value
        natural, wanted = (
            [axis for axis in axes if value.shape[axis] != 1] for axes in (value.natural_order(), order)
        )
        return value if natural[-1:] == wanted[-1:] else self.store(value)

    def _as_epilogue(self, work: Assignment, buffer: Buffer) -> Assignment | None:
        waiting = self._deferred[buffer]
        return waiting.backend.over_result(work, waiting.family, buffer, waiting.rows, waiting.columns)

    def _flush(self, buffer: Buffer) -> None:
        waiting = self._deferred[buffer]
        matrix = Lazy.dense(buffer, (waiting.rows, waiting.columns))
        self._run(buffer, Assignment.of(matrix, matrix))
        del self._deferred[buffer]

    def _run(self, buffer: Buffer, work: Assignment) -> None:
        waiting = self._deferred[buffer]
        epilogue = waiting.backend.epilogue(work, buffer, waiting.columns)
        family, write, origin, backend, *_ = waiting
        self.steps.append(
            KernelStep(family, lambda k: write(k, epilogue), origin, backend, (write, epilogue))
        )
