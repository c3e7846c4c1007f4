"""A program's steps and launches as text, for people."""

from collections.abc import Iterable

from stolon.program.program import Copy, Program, Segment


def render_steps(program: Program) -> str:
    def name(slot: int) -> str:
        return f"slot{slot}" if (weight := program.slots[slot].weight) is None else f"weight{weight}"

    def typed(slots: Iterable[int]) -> str:
        return ", ".join(f"{name(x)}: {program.slots[x].dtype}[{program.slots[x].size}]" for x in slots)

    def call(results: Iterable[int], function: str, operands: Iterable[int], origin: object) -> str:
        return f"{typed(results) or '()'} = {function}({', '.join(map(name, operands))})  # {origin}"

    lines = [f"program({typed(range(len(program.signature.fed(()))))})"]
    for step in program.steps:
        if not isinstance(step, Segment):
            kind = "copy" if isinstance(step, Copy) else f"host.{step.op}"
            lines.append(f"  {call(step.creates, kind, step.reads, step.origin)}")
            continue
        lines.append(f"  segment on {step.device}")
        for launch in step.launches:
            reads = (slot for slot in launch.slots if slot not in launch.writes)
            lines.append(f"    {call(launch.writes, launch.family, reads, launch.origin)}")
        lines += (f"    launches {x.first} to {x.last} repeat {x.times} times" for x in step.repeats)
    outputs = "(needs a run)" if program.outputs is None else ", ".join(name(x.slot) for x in program.outputs)
    return "\n".join([*lines, f"  return {outputs}"])
