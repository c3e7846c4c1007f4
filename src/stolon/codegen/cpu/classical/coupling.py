"""The kernel of `couple_pairs`. A unit is a row, which sweeps over its classes until they have settled."""

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, select
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dtypes import BOOL
from stolon.ir.primitives.classical import COUPLING_TOLERANCE, MOST_COUPLING_SWEEPS


def couple_pairs(schedule: Schedule, q: Lazy) -> Lazy:
    probabilities = Lazy.empty(q.dtype, q.shape[:2])
    schedule.launch("coupling", _kernel, schedule.dense(q), probabilities)
    return probabilities


def _kernel(k: CpuKernel, matrices: Lazy, probabilities: Lazy) -> None:
    count, classes = probabilities.shape
    assert isinstance(classes, int)
    qp = k.scratch(matrices.dtype, classes)

    def dot(a: CpuPointer, b: CpuPointer) -> Reg:
        total = k.variable(k.constant(0, a.dtype))
        with k.loop(0, classes) as j:
            total.set(total.get() + a[j] * b[j])
        return total.get()

    with k.share([count], 32 * classes * classes) as (row,):
        p = k.writes(probabilities.buffer) + row * classes

        def q(i: Index) -> CpuPointer:
            return k.reads(matrices.buffer) + (row * classes + i) * classes

        with k.loop(0, classes) as i:
            p[i] = 1 / classes
        sweeps = k.variable(0)
        with k.repeat() as leave_if:
            with k.loop(0, classes) as i:
                qp[i] = dot(q(i), p)
            pqp, is_moving = dot(p, qp), k.variable(k.constant(False, BOOL))
            with k.loop(0, classes) as i:
                is_moving.set(is_moving.get() | (abs(qp[i] - pqp) >= COUPLING_TOLERANCE / classes))
                p[i] = select(pqp.is_nan(), pqp, p[i])
            leave_if(~is_moving.get() | (sweeps.get() >= MOST_COUPLING_SWEEPS))
            sweeps.set(sweeps.get() + 1)
            with k.loop(0, classes) as i:
                change = (dot(p, qp) - qp[i]) / q(i)[i]
                p[i] += change
                with k.loop(0, classes) as j:
                    p[j], qp[j] = p[j] / (1 + change), (qp[j] + change * q(i)[j]) / (1 + change)
