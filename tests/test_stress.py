from runtime_support import Ledger

import stolon
from benchmarks.stress import Stress


def test_mixed_runs_from_four_threads_are_right_and_leave_nothing_behind():
    with stolon.Runtime(threads=2, allocator=(ledger := Ledger())) as runtime:
        stress = Stress(runtime)
        before = runtime.memory_stats().used
        assert stress.run(2000, threads=4, seed=0) == {"right": 2000}
        assert runtime.memory_stats().used == before
    assert not ledger.lent
