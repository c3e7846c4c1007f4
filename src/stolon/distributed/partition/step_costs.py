"""What each step costs, and each cut. Cut `i` lies before step `i`, and the last one after all steps."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from stolon.core.dtypes import Array
from stolon.distributed.partition.analysis import Analysis
from stolon.distributed.partition.costs import HEAVY_OPS
from stolon.distributed.partition.dataflow import Dataflow

MESSAGE_SECONDS = 30e-6  # at each end
SENT_BYTES_PER_SECOND = 3e9
BROKEN_FUSION = 4  # times the price of the bytes
FRAGILE_CUT_PENALTY = 0.01  # of the model's time, for a cut from which other shapes may suffer far more
LEAST_WEIGHT_BYTES = 256  # smaller constants are axes and the like


@dataclass(frozen=True)
class StepCosts:
    seconds: Array  # of each step
    cut_seconds: Array  # the seconds that each cut costs on either side; infinite where there can be none
    live_bytes: Array  # at each cut
    weights: list[tuple[int, list[int]]]  # the bytes of each, and the steps that need it, in order


def step_costs(flow: Dataflow, analysis: Analysis) -> StepCosts:
    step_seconds = np.array([analysis.work[index].seconds for index in flow.steps], float)
    fragility = FRAGILE_CUT_PENALTY * step_seconds.sum()
    last_read, last_needed = _last_uses(flow)
    fused = _short_lived(flow, analysis) | _fused_into_heavy_ops(flow, analysis)
    cut_seconds, live_bytes, barriers = changes = np.zeros((3, len(flow.steps) + 1))
    for step, index in enumerate(flow.steps):
        for name in filter(None, flow.nodes[index].output):
            last, nbytes = last_read.get(name, step), analysis.nbytes(name)
            seconds = nbytes / SENT_BYTES_PER_SECOND
            if name in fused:
                seconds = seconds * BROKEN_FUSION + fragility
            if analysis.merges_sizes(name):
                seconds += fragility
            _add(cut_seconds, step, last, seconds)
            _add(cut_seconds, step, last_needed.get(name, step), MESSAGE_SECONDS)
            _add(live_bytes, step, last, nbytes)
            _add(barriers, step, last, not analysis.can_cross(name))
    np.cumsum(changes, axis=1, out=changes)
    cut_seconds = np.where(barriers > 0, np.inf, np.maximum(cut_seconds, 0))
    return StepCosts(step_seconds, cut_seconds, live_bytes, _weights(flow))


def _add(changes: Array, first_step: int, last_step: int, amount: float) -> None:
    """To each cut between two steps, once the changes are summed up."""
    changes[first_step + 1] += amount
    changes[last_step + 1] -= amount


def _last_uses(flow: Dataflow) -> tuple[dict[str, int], dict[str, int]]:
    """The last step that reads each value, and the last that reads it or its shape."""
    read = {name: step for step, index in enumerate(flow.steps) for name in flow.reads[index]}
    needed = read | {name: len(flow.steps) - 1 for name in flow.outputs if flow.is_repeated(name)}
    for index in sorted(flow.repeated, reverse=True):
        last = max(needed.get(name, 0) for name in flow.nodes[index].output)
        needed |= {name: max(last, needed.get(name, 0)) for name in flow.reads[index]}
    return read, needed


def _short_lived(flow: Dataflow, analysis: Analysis) -> set[str]:
    """The values that no heavy op reads or comes between, views aside. A whole model never stores them."""
    heavy = np.cumsum([not analysis.work[index].primitives.isdisjoint(HEAVY_OPS) for index in flow.steps])
    ends: dict[str, int] = {}  # how many heavy ops have run when each is read for the last time
    found: set[str] = set()
    for index, now in zip(reversed(flow.steps), heavy[::-1], strict=True):
        outputs = flow.nodes[index].output
        found.update(name for name in outputs if ends.get(name, now) == now)
        is_view = not analysis.work[index].seconds
        end = max(ends.get(name, now) for name in outputs) if is_view else now
        ends |= {name: max(end, ends.get(name, 0)) for name in flow.reads[index]}
    return found


def _fused_into_heavy_ops(flow: Dataflow, analysis: Analysis) -> set[str]:
    """The values that a matmul takes without their being stored: attention's weights, and widened bytes."""
    weights: set[str] = set()
    widened: set[str] = set()
    for index in flow.steps:
        primitives, outputs = analysis.work[index].primitives, flow.nodes[index].output
        if primitives.isdisjoint(HEAVY_OPS):
            if "softmax" in primitives or not weights.isdisjoint(flow.reads[index]):
                weights.update(outputs)
            if "dequantize" in primitives:
                widened.update(outputs)
    return weights | widened


def _weights(flow: Dataflow) -> list[tuple[int, list[int]]]:
    """A weight is an initializer, known by its name, or all that a node holds, known by its position."""
    sizes: dict[str | int, int] = dict([*flow.initializer_bytes.items(), *enumerate(flow.held_bytes)])
    behind: dict[str, set[str | int]] = {
        x: {x} for x in flow.initializer_bytes if sizes[x] >= LEAST_WEIGHT_BYTES
    }
    steps = {index: step for step, index in enumerate(flow.steps)}
    users = defaultdict(list)
    for index in flow.live:
        used: set[str | int] = {index} if sizes[index] >= LEAST_WEIGHT_BYTES else set()
        used.update(*(behind.get(name, ()) for name in flow.reads[index]))
        if index in steps:
            for weight in used:
                users[weight].append(steps[index])
        else:
            behind |= dict.fromkeys(flow.nodes[index].output, used)
    return [(sizes[weight], users[weight]) for weight in sizes if weight in users]
