"""Logs a compilation that a run had to wait for, with its cause."""

import logging
import re
from collections.abc import Sequence

from stolon.core.dims import Dim, substitute, symbol, symbols_in
from stolon.core.guards import dtype_of_code, first_broken
from stolon.program.program import Program
from stolon.runtime.executor.actors import label_of

NOTICEABLE_SECONDS = 0.5

_log = logging.getLogger("stolon")


def log_stall(model: str, new: Program, earlier: Sequence[Program], seconds: float, *, has_cli: bool) -> None:
    """`earlier` are the variants that did not serve. `has_cli` says that `stolon compile` makes such."""
    what = "a branch or a loop in " * bool(new.specialisation.body) + model
    remedy = "The cache now has that variant"
    if has_cli:
        remedy += "; to compile it ahead of time, give such inputs to `stolon compile --inputs FILE.npz`"
    level = logging.WARNING if seconds >= NOTICEABLE_SECONDS else logging.INFO
    _log.log(
        level, "a run waited %.1f s to compile %s, since %s. %s.", seconds, what, _cause(new, earlier), remedy
    )


def _cause(new: Program, earlier: Sequence[Program]) -> str:
    """Of the variants that were made for the same inputs, the one that got furthest says most."""
    bindings, overridden, *_ = new.specialisation
    rivals = [program for program in earlier if program.specialisation.overridden == overridden]
    if not rivals:
        replaced = f"feeds that replace {', '.join(map(repr, overridden)) or 'no initializer'}"
        return f"it had no code for {replaced}" if earlier else "the cache had lost its code"
    broken = [(guard, x) for x in rivals if (guard := first_broken(x.all_guards, bindings))]
    if not broken:
        return "its code depends on sizes or values that only a run can give"
    guard, program = max(broken, key=lambda pair: pair[1].all_guards.index(pair[0]))

    def spelled(dim: Dim) -> Dim:
        return substitute(dim, lambda atom: symbol(_meaning(atom.name, program), signed=atom.signed), {})

    names = sorted(symbols_in(guard.left, guard.right))
    found = " and ".join(f"{_meaning(name, program)} is {_value(name, bindings[name])}" for name in names)
    is_type = any(name.endswith(".dtype") for name in names) and isinstance(guard.right, int)
    right = _value(names[0], guard.right) if is_type else spelled(guard.right)
    return f"its code assumed that {spelled(guard.left)} {guard.relation} {right}, but {found}"


def _value(name: str, value: Dim) -> object:
    return dtype_of_code(value) if name.endswith(".dtype") and isinstance(value, int) else value


def _meaning(name: str, program: Program) -> str:
    """A symbol in the model's own terms."""
    calls = {call.label: call for call in program.calls}
    body, overridden = program.specialisation.body, program.specialisation.overridden
    inputs = [] if body else [port.name for port in program.signature.fed(overridden)]
    if name.endswith("]"):
        call, element = calls[label_of(name)], name[name.rindex("[") :]
        slot = call.operands[0].slot
        return (inputs[slot] if slot < len(inputs) else f"(a value for {call.origin})") + element
    owner, _, part = name.rpartition(".")
    if fed := re.fullmatch(r"in(\d+)", owner):
        tensor = f"(the body's input {fed[1]})" if body else inputs[int(fed[1])]
    else:
        tensor = f"(result {owner.rpartition('/')[2]} of {calls[label_of(name)].origin})"
    return f"{tensor}.shape[{part}]" if part.isdigit() else f"{tensor}.{part}"
