"""Only `system/` depends on the operating system. import-linter checks the modules, and this the rest."""

import ast
import re
from pathlib import Path

import pytest

import stolon

PACKAGE = Path(stolon.__file__).parent

# All that may be used of these modules. Each is the same on Linux, macOS and Windows.
PORTABLE = {
    "os": "PathLike SEEK_END W_OK _exit access close devnull dup dup2 environ fdopen fsdecode fsencode "
    "fspath fstat getpid listdir path stat_result strerror urandom",
    "time": "perf_counter perf_counter_ns process_time sleep time time_ns",  # Windows's `monotonic` is coarse
}
SPECIFIC_TEXT = re.compile(r"/(proc|sys|dev|tmp|var)(/.*)?|(pthread|posix|sched|clock)_\w+")


def specific_uses(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(ast.Name(module), name) if module in PORTABLE:
                if name not in PORTABLE[module].split():
                    yield f"{module}.{name}"
            case ast.ImportFrom(module, names) if module in PORTABLE:
                yield from (f"{module}.{x.name}" for x in names if x.name not in PORTABLE[module].split())
            case ast.Call(ast.Name("getattr" | "hasattr"), [ast.Name(module), *_]) if module in PORTABLE:
                yield ast.unparse(node)
            case ast.Constant(str(text)) if SPECIFIC_TEXT.fullmatch(text):
                yield text
            case (
                ast.Attribute(ast.Name("sys"), "platform")
                | ast.Attribute(_, "st_uid" | "st_gid" | "st_blocks")
                | ast.Call(ast.Attribute(_, "CDLL") | ast.Name("CDLL"), [ast.Constant(None), *_])
                | ast.keyword("process_group" | "start_new_session" | "preexec_fn" | "pass_fds")
            ):
                yield ast.unparse(node)


def test_no_other_package_depends_on_the_operating_system():
    others = [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "system")]
    assert others
    assert [(path, use) for path in others for use in specific_uses(path.read_bytes())] == []


@pytest.mark.parametrize(
    "source",
    [
        "os.preadv(file, [piece], 0)",
        "from os import fork",
        "hasattr(os, 'memfd_create')",
        "time.CLOCK_MONOTONIC",
        "ctypes.CDLL(None, use_errno=True).madvise",
        "sys.platform == 'linux'",
        "path.stat().st_uid",
        "Popen(command, process_group=0)",
        "Path(f'/proc/{pid}/status')",
        "open('/sys/fs/cgroup/cpu.max')",
        "f.call('pthread_cond_wait', [])",
    ],
)
def test_each_kind_of_dependence_is_found(source):
    assert len(list(specific_uses(source))) == 1
