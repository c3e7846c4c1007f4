"""The default number of threads, in Linux's control groups."""

import math

import pytest

from stolon.system.cores import available_cores, cpu_quota
from tests.helpers.systems import on_linux

V1 = "35 25 0:30 {} /sys/fs/cgroup/cpu,cpuacct rw,nosuid shared:9 - cgroup cgroup rw,cpu,cpuacct"
V2 = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw,nsdelegate"
CPUSET = "36 25 0:31 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"
UNIFIED = "37 25 0:32 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"


def v1(group, quota):
    return {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 1000}


CASES = {  # the process's groups, the mounts, the files below /sys/fs/cgroup, and the cores
    "a container": (["0::/"], [V2.format("/")], {"cpu.max": "2500 1000"}, 2.5),
    "no quota": (["0::/a"], [V2.format("/")], {"a/cpu.max": "max 1000"}, math.inf),
    "a parent's": (
        ["0::/a/b:c/d"],
        [V2.format("/")],
        {"a/cpu.max": "3000 1000", "a/b:c/cpu.max": "max 1000", "a/b:c/d/cpu.max": "8000 1000"},
        3,
    ),
    "a sibling's": (["0::/a"], [V2.format("/")], {"b/cpu.max": "1000 1000"}, math.inf),
    "v1, in a container": (["4:cpu,cpuacct:/docker/x"], [V1.format("/docker/x")], v1(".", 2000), 2),
    "v1, with no quota": (["4:cpu,cpuacct:/"], [V1.format("/")], v1(".", -1), math.inf),
    "v1 beside v2, a parent's": (
        ["5:cpuset:/other", "4:cpu,cpuacct:/a/b", "0::/a/b"],
        [CPUSET, V1.format("/"), UNIFIED],
        v1("a", 500) | v1("a/b", -1) | v1("other", 100),
        0.5,
    ),
    "a name with a space": (["0::/a b/c"], [V2.format(r"/a\040b")], {"c/cpu.max": "4000 1000"}, 4),
}


@pytest.mark.parametrize(("groups", "mounts", "files", "cores"), CASES.values(), ids=CASES)
@on_linux
def test_the_tightest_quota_above_the_process_is_found(tmp_path, groups, mounts, files, cores):
    own = {"proc/self/cgroup": "\n".join(groups), "proc/self/mountinfo": "\n".join(mounts)}
    for name, text in (own | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(tmp_path) == cores


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) == math.inf


@pytest.mark.parametrize(("quota", "count"), [(0.5, 1), (2.5, 2), (64, 8), (math.inf, 8)])
@on_linux
def test_threads_default_to_the_whole_cores_of_the_quota(monkeypatch, quota, count):
    monkeypatch.setattr("stolon.system.cores.affinity", lambda: range(8))
    monkeypatch.setattr("stolon.system.cores.cpu_quota", lambda: quota)
    assert available_cores() == count
