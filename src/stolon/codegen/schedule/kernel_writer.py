"""Writes one kernel for all the steps that differ only in their buffers, as a model's layers do."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from stolon.codegen.builder.kernel import Kernel
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.schedule.schedule import KernelStep
from stolon.core.dims import Expr
from stolon.core.dtypes import Array
from stolon.core.memo import Memo
from stolon.ir.origin import Origin

REMEMBERED = 512


class Written(NamedTuple):
    name: str
    kernel: Kernel
    renamed: Mapping[Any, Any]  # the buffers and origins that `kernel` names, each with the step's own


class KernelWriter:
    def __init__(self) -> None:
        self._written: Memo[Hashable, tuple[str, Kernel, list[object]]] = Memo(REMEMBERED)

    def write(self, step: KernelStep) -> Written:
        form, parts = _form_of((step.family, step.backend, step.write))
        if known := self._written.find(form):
            return Written(*known[:2], dict(zip(known[2], parts, strict=True)))
        with _noting_reads([x for x in parts if isinstance(x, Buffer)]) as reads:
            step.write(k := step.backend.new_kernel(step.family))
            name = step.backend.add(k)
        # A form has no values of constants, nor a place for what the writer has made up itself.
        named = {*(x for x in k.arguments if isinstance(x, Buffer)), *(origin for origin, _ in k.checks)}
        if not reads and named.issubset(parts):
            self._written.keep(form, (name, k, parts))
        return Written(name, k, {})


def _form_of(root: object) -> tuple[Hashable, list[object]]:
    """All that `root` is made of, with numbers for what has an identity, as a buffer has; and those things.

    An object that is not looked into, such as an array, equals only itself. So `root` must outlive the form.
    """
    form: list[object] = []
    numbers: dict[object, int] = {}
    pending: list[Any] = [root]
    while pending:
        kind: Any = type(item := pending.pop())
        if kind is int or kind is Expr or kind is str or item is None:
            form.append(item)
            continue
        is_numbered, look_into = _treatment(kind)
        form.append(kind)
        if is_numbered:
            count = len(numbers)
            form.append(number := numbers.setdefault(item, count))
            if number < count:
                continue
        inside = look_into(item)
        form.append(len(inside))
        pending += inside
    return tuple(form), list(numbers)


@cache
def _treatment(kind: Any) -> tuple[bool, Callable[[Any], Sequence[object]]]:
    """Whether objects of a type are told apart by a number, and what is inside one."""
    if kind is Origin:
        return True, lambda _: ()
    if issubclass(kind, tuple | list):
        return False, lambda items: items
    if kind is FunctionType:
        return True, _inside_function
    if kind is partial:
        return False, lambda call: (call.func, call.args, *call.keywords.items())
    if issubclass(kind, bool | float | np.generic):
        return False, lambda number: (np.asarray(number).tobytes().hex(),)  # 0.0 is not -0.0
    if issubclass(kind, np.dtype):
        return False, lambda dtype: (dtype.str,)  # each of ml_dtypes' formats has a class of its own
    if issubclass(kind, Buffer):
        names = [field.name for field in fields(kind) if field.name != "contents"]
        return True, lambda buffer: (int(buffer.contents is None), *[getattr(buffer, x) for x in names])
    if not is_dataclass(kind):
        return False, lambda item: (id(item),)
    names = [field.name for field in fields(kind)]
    return kind.__eq__ is object.__eq__, lambda item: [getattr(item, name) for name in names]


def _inside_function(function: FunctionType) -> list[object]:
    inside: list[object] = [id(function.__code__), function.__defaults__, id(function.__kwdefaults__)]
    for cell in function.__closure__ or ():
        try:
            inside.append([cell.cell_contents])
        except ValueError:  # its variable was never set
            inside.append([])
    return inside


@contextmanager
def _noting_reads(buffers: Sequence[Buffer]) -> Iterator[list[Buffer]]:
    """Lists the constants whose values are asked for meanwhile."""
    makers = {buffer: buffer.contents for buffer in buffers if buffer.contents}
    reads: list[Buffer] = []

    def read(buffer: Buffer) -> Array:
        reads.append(buffer)
        return makers[buffer]()

    for buffer in makers:
        buffer.contents = partial(read, buffer)
    yield reads
    for buffer, make in makers.items():
        buffer.contents = make
