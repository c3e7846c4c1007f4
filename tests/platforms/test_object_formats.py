"""Code for macOS and Windows, built on any machine. On Linux, Mach-O objects are also linked and run."""

import ctypes
import re
import struct
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np

from stolon.backends.cpu import code
from stolon.backends.cpu.target import host_target, named_target
from stolon.codegen.cpu.driver import driver_code
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.storage.source import Source
from stolon.system import calls
from tests.helpers.models import assert_close, load_for, parse, run_interpreter
from tests.helpers.systems import on_linux

APPLE = replace(named_target("armv8.4-a"), triple="arm64-apple-darwin24.0.0", cpu="apple-m1")
WINDOWS = replace(named_target("x86-64-v3"), triple="x86_64-pc-windows-msvc-elf")
MODEL = parse(
    "g (float[n,200] x) => (y) { h = MatMul(x, w)  s = Tan(h)  y = Softmax(s) }",
    w=np.random.default_rng(0).standard_normal((200, 96), np.float32) / 99,
)


def mach_o_imports(image):
    magic, kind, count = struct.unpack_from("<I8xII", image)
    assert (magic, kind) == (0xFEEDFACF, 1)  # an object of 64 bits
    position = 32
    for _ in range(count):
        command, size, symbols, number, strings = struct.unpack_from("<5I", image, position)
        if command == 2:
            table = struct.iter_unpack("<IB11x", image[symbols : symbols + 16 * number])
            return {image[strings + name :].partition(b"\0")[0].decode() for name, kind in table if kind == 1}
        position += size
    return set()


def addresses_on_linux(objects):
    found = {name: getattr(ctypes.CDLL(None), name[1:], None) for x in objects for name in mach_o_imports(x)}
    return {
        name: ctypes.cast(function, ctypes.c_void_p).value for name, function in found.items() if function
    }


def test_the_driver_for_macos_calls_only_what_it_has():
    threads = {f"_pthread_{x}" for x in ("mutex_lock", "mutex_unlock", "cond_wait", "cond_broadcast")}
    others = {"_sched_yield", "_clock_gettime", "_pread", "_pwrite", "_memcpy"}
    assert mach_o_imports(driver_code(APPLE)) == threads | others
    assert not re.search(b"__compact_unwind|__eh_frame", driver_code(APPLE))  # which would need registering


def test_code_for_macos_leaves_the_systems_register_alone():
    compiler = OnnxCompiler(Source(MODEL.SerializeToString()))
    assert re.search(r"\bx18\b", compiler.assembly(replace(APPLE, triple="aarch64-linux-gnu"), "*"))
    assert not re.search(r"\b[xw]18\b", compiler.assembly(APPLE, "*"))


@on_linux
def test_mach_o_objects_link_and_run(monkeypatch):
    """The two systems pass arguments alike. They differ in a clock's number, and the `_` before names."""
    target = replace(host_target(), triple=f"{host_target().triple.partition('-')[0]}-apple-darwin24.0.0")
    monkeypatch.setitem(calls.CALLS, "darwin", calls.CALLS["darwin"]._replace(clock=calls.HOST_CALLS.clock))
    export, find = llvm.JITLibraryBuilder.export_symbol, llvm.ResourceTracker.__getitem__
    monkeypatch.setattr(llvm.JITLibraryBuilder, "export_symbol", lambda self, name: export(self, f"_{name}"))
    monkeypatch.setattr(llvm.ResourceTracker, "__getitem__", lambda self, name: find(self, f"_{name}"))
    monkeypatch.setattr(code, "imports_of", addresses_on_linux)
    feeds = {"x": np.random.default_rng(0).standard_normal((300, 200), np.float32)}
    with load_for(MODEL, [target], 2) as loaded:
        assert_close(loaded.run(feeds).values(), run_interpreter(MODEL, feeds))


def test_a_large_frame_is_probed_on_windows():
    """The stack there grows by one guard page at a time."""
    assert "__chkstk" in calls.undefined_symbols(driver_code(WINDOWS))
