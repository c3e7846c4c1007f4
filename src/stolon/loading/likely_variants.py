"""Compiles ahead of time the variants that a model's runs are likely to need, as its own guards tell.

A case gives values to only a few symbols. The compiler guesses the rest, as it does for the first variant.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, product

from stolon.core.dims import Dim, Expr, bounds, symbol, symbols_in
from stolon.core.dtypes import BOOL
from stolon.core.errors import InputError, ModelError
from stolon.core.guards import Bindings, first_broken
from stolon.loading.programs import Programs
from stolon.program.program import Program

MOST_COMPILED, MOST_CASES = 16, 1024
# Stand for any cache and any prompt. They are unlike each other, and unlike most sizes in a model.
SOME_PAST, SOME_NEW = 11, 7


def compile_likely_variants(programs: Programs) -> Program:
    """Gives the first variant, which takes no bindings. Call it with forks excluded."""
    found: list[Program] = []

    def provide(case: Bindings) -> None:
        for stored in programs.candidates(case, ()):
            stored.entry.close()
            found.append(stored.program)
            if _serves(stored.program, case):
                break

    provide({})
    first = found[-1]
    tried: list[Bindings] = []
    while len(tried) < MOST_COMPILED:
        lacking = (x for x in _cases(found) if x not in tried and not any(_serves(p, x) for p in found))
        if (case := next(lacking, None)) is None:
            break
        tried.append(case)
        with suppress(InputError, ModelError):  # no run may ever ask for it, and one that does is told why
            provide(case)
    return first


def _serves(program: Program, case: Bindings) -> bool:
    made_for = program.specialisation
    if made_for.overridden or not case or program.outputs is None:
        return not made_for.overridden and made_for.bindings == case
    decided = (x for x in program.all_guards if symbols_in(x.left, x.right) <= case.keys())
    broken = first_broken(decided, case)
    return broken is None or broken.error is not None


def _cases(programs: Sequence[Program]) -> Iterator[Bindings]:
    """Each setting of the switches, with each state of a cache."""
    switches = _switches(programs)
    states = [state for program in programs for state in _cache_states(program)]
    settings = (dict(zip(switches, values, strict=True)) for values in product(*switches.values()))
    return islice((setting | state for setting in settings for state in ({}, *states)), MOST_CASES)


def _switches(programs: Sequence[Program]) -> dict[str, list[int]]:
    """The inputs of one element that choose a branch, each with the values that lead different ways.

    Those are booleans, and integers that the compiler has guessed to equal a constant.
    """
    values: defaultdict[str, set[int]] = defaultdict(set)
    compared: defaultdict[str, set[int]] = defaultdict(set)
    for program in programs:
        for bind in (x for x in program.calls if x.op == "bind"):
            slot, name = bind.operands[0].slot, f"{bind.label}[0]"
            if slot >= len(program.signature.inputs) or program.slots[slot].size != 1:
                continue
            if program.slots[slot].dtype == BOOL:
                values[name] |= {0, 1}
            for guard in (x for x in program.all_guards if x.relation in ("==", "!=") and not x.error):
                sides = {guard.left, guard.right} - {symbol(name, signed=True)}
                if len(sides) == 1 and isinstance(constant := sides.pop(), int):
                    compared[name].add(constant)
                    if guard.relation == "==" and name not in program.specialisation.bindings:
                        values[name].add(constant + 1)
    return {name: sorted(own | compared[name]) for name, own in values.items()}


def _cache_states(program: Program) -> Iterator[Bindings]:
    """A cache is an input that comes back longer. It starts empty, and grows by many places or by one."""
    for growth, lengths in _caches(program).items():
        names = symbols_in(growth)
        steps = [{name: new} for name in names if growth == symbol(name) for new in (SOME_NEW, 1)]
        for past, step in product((SOME_PAST, 0), steps or [{}]):
            yield dict.fromkeys(lengths, past) | step


def _caches(program: Program) -> dict[Dim, list[str]]:
    """The symbols of their lengths, by how much those grow."""
    lengths: defaultdict[Dim, list[str]] = defaultdict(list)
    for shape, dtype in dict.fromkeys((x.shape, program.slots[x.slot].dtype) for x in program.outputs or ()):
        for index, port in enumerate(program.signature.inputs):
            if port.dtype != dtype or len(port.shape or ()) != len(shape):
                continue
            for axis, size in enumerate(shape):
                if isinstance(size, Expr) and (name := f"in{index}.{axis}") in symbols_in(size):
                    growth = size - symbol(name)
                    if growth != 0 and bounds(growth)[0] >= 0 and name not in symbols_in(growth):
                        lengths[growth].append(name)
    return lengths
