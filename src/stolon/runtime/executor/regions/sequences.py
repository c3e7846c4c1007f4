"""Sequences that are made and used up within a region, as the lists of a scripted model are.

The items lie end to end in one slot. A second has an entry for each: where it starts, and its shape. To
append writes in place, which is safe because a sequence is handed on to only one step that may extend it.
"""

from stolon.backends.cpu.instructions import Assign, Instruction, Jump, Load, Store, loop
from stolon.core.dims import Dim, Shape, maximum, minimum, product
from stolon.core.dtypes import BOX, I32, I64, U8
from stolon.core.guards import Guard
from stolon.program.program import Address, HostCall
from stolon.runtime.executor.regions.scope import ItemStore, NotNative, Placed, Scope, copy

ENTRY_WORDS = 8


def construct(scope: Scope, step: HostCall, *items: Placed) -> list[Placed]:
    names = scope.names
    count, nbytes = names.register(), names.register()
    contents, entries = names.empty(U8, (nbytes,)), names.empty(I64, (count, ENTRY_WORDS))
    names.sequences[contents.address] = ItemStore(entries.address, str(count), str(nbytes))
    scope.code += Assign(str(count), 0), Assign(str(nbytes), 0)
    scope.code.append(copy(contents._replace(shape=(0,)), entries, step.origin))  # both live from here on
    sequence = Placed(contents.address, BOX, (0, 0))
    for item in items:
        (sequence,) = append(scope, step, sequence, item)
    return [sequence]


def append(scope: Scope, step: HostCall, sequence: Placed, item: Placed, *position: Placed) -> list[Placed]:
    store, (count, nbytes) = scope.names.sequences[sequence.address], sequence.shape
    if position or store.kind not in (None, item.kind) or len(item.shape) >= ENTRY_WORDS:
        raise NotNative
    store.kind, grown = item.kind, (count + 1, nbytes + item.nbytes)
    scope.code += Assign(store.count, grown[0]), Assign(store.nbytes, grown[1])
    scope.code += (Store(_word(store, count, i), size) for i, size in enumerate((nbytes, *item.shape)))
    scope.code.append(copy(item.at(sequence.address, nbytes), item, step.origin))
    return [sequence._replace(shape=grown)]


def length(scope: Scope, step: HostCall, sequence: Placed) -> list[Placed]:
    result = scope.names.empty(I64, ())
    scope.code.append(Store(result.address, sequence.shape[0]))
    return [result]


def item_at(scope: Scope, step: HostCall, sequence: Placed, position: Placed) -> list[Placed]:
    if position.dtype not in (I64, I32):
        raise NotNative
    given, count = scope.names.register(signed=True), sequence.shape[0]
    scope.code.append(Load(str(given), position.address, position.dtype))
    scope.require(Guard(-count, "<=", given))
    scope.require(Guard(count, ">", given))
    loads, item = _item(scope, sequence, given - count * minimum(maximum(given, -1), 0))
    scope.code += *loads, copy(result := scope.names.empty(item.dtype, item.shape), item, step.origin)
    return [result]


def join(scope: Scope, step: HostCall, sequence: Placed) -> list[Placed]:
    """One loop adds up the result's size, and a second copies each row of each item into its place."""
    names, axis, is_stacked = scope.names, step.attrs["axis"], step.attrs["new_axis"]
    total, (number, row, filled) = names.register(), (names.counter() for _ in range(3))
    (first_loads, first), (loads, item) = _item(scope, sequence, 0), _item(scope, sequence, number)
    if not -(rank := len(item.shape) + is_stacked) <= axis < rank:
        raise NotNative
    axis %= rank

    def around(shape: Shape) -> tuple[Shape, Dim, Shape]:
        return shape[:axis], 1 if is_stacked else shape[axis], shape[axis + (not is_stacked) :]

    (outer, _, inner), (before, extent, after) = around(first.shape), around(item.shape)
    scope.require(Guard(sequence.shape[0], ">", 0))
    each_item = [Guard(sequence.shape[0], ">", number)]
    sizes = zip(outer + inner, before + after, strict=True)
    measure = [*loads, *(Jump(scope.failed, unless=Guard(a, "==", b)) for a, b in sizes)]
    measure.append(Assign(str(total), total + extent))
    scope.code += *first_loads, Assign(str(total), 0), *loop(str(number), each_item, measure)

    result, part = names.empty(item.dtype, (*outer, total, *inner)), item._replace(shape=(extent, *inner))
    place = part.at(result.address, (row * total + filled) * product(inner) * item.dtype.itemsize)
    rows = [copy(place, part.at(part.address, row * part.nbytes), step.origin)]
    fill = [*loads, *loop(str(row), [Guard(product(outer), ">", row)], rows)]
    scope.code += copy(result._replace(shape=(0,)), result, step.origin), Assign(str(filled), 0)
    scope.code += loop(str(number), each_item, [*fill, Assign(str(filled), filled + extent)])
    return [result]


def _item(scope: Scope, sequence: Placed, number: Dim) -> tuple[list[Instruction], Placed]:
    """With the instructions that read its entry."""
    if (kind := (store := scope.names.sequences[sequence.address]).kind) is None:
        raise NotNative
    start, *shape = registers = [scope.names.counter(), *(scope.names.register() for _ in range(kind[1]))]
    loads: list[Instruction] = [Load(str(x), _word(store, number, i), I64) for i, x in enumerate(registers)]
    return loads, Placed(sequence.address._replace(start=start), kind[0], tuple(shape))


def _word(store: ItemStore, number: Dim, index: int) -> Address:
    return store.entries._replace(start=(number * ENTRY_WORDS + index) * I64.itemsize)
