"""Several ranks under a real `mpiexec`. What they do is in rank_scenarios.py."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from types import SimpleNamespace

import pytest

from stolon.program.program import HostCall
from stolon.runtime.executor.actors import Actor
from stolon.runtime.executor.early_outputs import past_all_guards
from tests.train import rank_scenarios
from tests.train.rank_scenarios import SCENARIOS, alone, batch, digest, together

# Unlike Hydra, it opens no port.
MPIEXEC = shutil.which("mpiexec.gforker", path=sysconfig.get_path("scripts"))
needs_mpi = pytest.mark.skipif(MPIEXEC is None, reason="needs the mpich package")


def on_ranks(count, *arguments):
    command = [MPIEXEC, "-n", str(count), sys.executable, rank_scenarios.__file__, *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    limited = os.environ | {"MPIEXEC_TIMEOUT": "200"}
    with subprocess.Popen(command, **pipes, errors="replace", env=limited, start_new_session=True) as job:
        try:
            output, _ = job.communicate(timeout=230)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    return job.returncode, output


@needs_mpi
def test_the_scenarios(tmp_path, subtests):
    status, output = on_ranks(2, "all", tmp_path)
    assert status == 0, output
    for name in SCENARIOS:
        with subtests.test(name):
            first, second = (json.loads((tmp_path / f"{name}.{rank}.json").read_text()) for rank in (0, 1))
            for report in (first, second):
                assert "error" not in report, report["error"]
            assert first == second  # to the bit
            if first["result"] == "skip":
                pytest.skip("there is no such device")


@needs_mpi
@pytest.mark.slow
def test_three_ranks_train_as_one_process_does(tmp_path):
    status, output = on_ranks(3, "three", tmp_path)
    assert status == 0, output
    assert len({(tmp_path / f"{rank}.json").read_text() for rank in range(3)}) == 1


@pytest.mark.sweep
@needs_mpi
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "rank 1 failed with KeyError: 'a slip in the script'"),
        ("raise, with rank 0 busy", "KeyError: 'a slip in the script'"),
        ("exit", "rank 1 is exiting while rank 0 is at step 1"),
        ("die", ""),
    ],
)
def test_one_ranks_end_is_the_end_of_all(how, message):
    status, output = on_ranks(2, how)
    assert status != 0
    assert message in output


def test_no_output_is_final_while_a_guard_may_fail():
    guarded = HostCall("nonzero", {}, (), (), None, "label", ("a guard",))
    before, check, beside, after, last = (
        Actor(SimpleNamespace(step=step), successors=successors)
        for step, successors in [(None, [1, 2]), (guarded, [3]), (None, [4]), (None, [4]), (None, [])]
    )
    assert past_all_guards([before, check, beside, after, last]) == [after, last]


def test_a_process_without_mpiexec_trains_alone():
    group, one = together(), alone()
    assert (group.rank, group.ranks) == (0, 1)
    assert group.step(batch(0)) == one.step(batch(0))
    assert digest(group) == digest(one)
