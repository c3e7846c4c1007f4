"""What differs between operating systems, for the tests."""

import ctypes
import os
import signal
import sys
import time

import psutil
import pytest

IS_WINDOWS = sys.platform == "win32"
UNDER_QEMU = "QEMU_CPU" in os.environ  # as `tests/platforms/python` sets it
if UNDER_QEMU:
    psutil.PROCFS_PATH = "/proc/self/.."  # since /proc itself lists only a stand-in for cpuinfo

starts_threads_after_a_fork = pytest.mark.skipif(UNDER_QEMU, reason="QEMU 7 itself may abort on that")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_posix = pytest.mark.skipif(IS_WINDOWS, reason="needs Linux or macOS")
on_windows = pytest.mark.skipif(not IS_WINDOWS, reason="needs Windows")
as_root = pytest.mark.skipif(IS_WINDOWS or os.geteuid() != 0, reason="acts as another user")


def forks(test):
    return on_posix(pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")(test))


def press_ctrl_c():
    """From any thread. On Windows, `os.kill` would end the process."""
    signal.raise_signal(signal.SIGINT) if IS_WINDOWS else os.kill(os.getpid(), signal.SIGINT)


def let_everyone_write(path):
    if not IS_WINDOWS:
        path.chmod(0o777)
        return
    security, advapi = ctypes.c_void_p(), ctypes.windll.advapi32
    parse = advapi.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse("D:(A;;FA;;;WD)", 1, ctypes.byref(security), None)
    assert advapi.SetFileSecurityW(str(path), 4, security)


def open_descriptors():
    def is_open(descriptor):
        try:
            return bool(os.fstat(descriptor))
        except OSError:
            return False

    return sum(map(is_open, range(4096)))


def native_threads():
    return {thread.id for thread in psutil.Process().threads()}


def let_the_clock_tick(path):
    """So that the file's next change moves its times."""
    time.sleep(0.06 if path.stat().st_mtime_ns % 10**9 else 2.1)


def name_of_target(target):
    """Arm's levels all have the same processor, and differ in their last feature."""
    return target.cpu if target.cpu != "generic" else target.features[-1].lstrip("+")
