"""What makes compiling quick must not show in the program: kernels written once, and several threads."""

import ctypes
import platform
import threading
from functools import partial

import numpy as np
import pytest

import stolon
from stolon import compiler
from stolon.backends.cpu.target import host_target
from stolon.codegen.builder.llvm import LlvmDefinition
from stolon.codegen.cpu import backend, machine
from stolon.codegen.cpu.backend import CpuBackend
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.schedule import kernel_writer
from stolon.codegen.schedule.kernel_writer import KernelWriter
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dtypes import F32
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.program import serialise
from stolon.program.program import Specialisation
from stolon.storage.source import Source
from tests.helpers.models import parse
from tests.helpers.random_graphs import GRAPHS, Sketch
from tests.helpers.random_steps import STEPS
from tests.helpers.runtime import HANG, in_a_new_process

rng = np.random.default_rng(0)


def layers(count):
    lines = (
        f"""p{i} = MatMul(x{i}, w{i})  a{i} = Tanh(p{i})  s{i} = Add(a{i}, x{i})
            x{i + 1} = LayerNormalization(s{i}, g{i})"""
        for i in range(count)
    )
    weights = {f"w{i}": rng.standard_normal((24, 24), np.float32) for i in range(count)}
    weights |= {f"g{i}": rng.standard_normal(24, np.float32) for i in range(count)}
    return parse(f"g (float[N,24] x0) => (float[N,24] x{count}) {{ {' '.join(lines)} }}", **weights)


def compiled(model):
    """The program as it is stored, and its weights."""

    def keep(weight):
        weights.append(weight.tobytes())
        return len(weights) - 1

    weights, source = [], Source(model.SerializeToString())
    program = OnnxCompiler(source).compile(Specialisation({}), host_target(), keep, lambda *_: None)
    return serialise.dumps(program), weights


def test_more_layers_write_no_more_kernels(monkeypatch):
    def written(model):
        families.clear()
        compiled(model)
        return len(families)

    families, new_kernel = [], CpuBackend.new_kernel
    monkeypatch.setattr(CpuBackend, "new_kernel", lambda *x: families.append(x) or new_kernel(*x))
    assert 0 < written(layers(2)) == written(layers(9))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [None, *range(GRAPHS)])
def test_a_program_is_the_same_if_every_kernel_is_written_afresh(seed, monkeypatch):
    monkeypatch.setattr(machine, "object_code", lambda units, _: repr(units).encode())
    monkeypatch.setattr(compiler, "driver_code", lambda _: b"")
    model = layers(3) if seed is None else Sketch(seed, STEPS).model()
    shared = compiled(model)
    monkeypatch.setattr(kernel_writer, "REMEMBERED", 0)
    assert compiled(model) == shared


def test_an_index_out_of_range_names_its_own_node():
    text = """g (float[4] x, int64[2] i, int64[2] j) => (float[2] y, float[2] z) {
        [first] y = Gather(x, i)
        [second] z = Gather(x, j) }"""
    with stolon.load(parse(text)) as model, pytest.raises(stolon.InputError, match="'second'"):
        model.run({"x": np.ones(4, F32), "i": [0, 1], "j": [0, 7]})


def copy(k, source, result):
    k.writes(result.buffer)[0] = k.reads(source.buffer)[0]


def fill(k, value, result):
    k.writes(result.buffer)[0] = value


def fill_from_constant(k, source, result):
    fill(k, float(source.array()[0]), result)


def one():
    return Lazy.empty(F32, (1,))


def constant(value):
    return Lazy.constant(np.float32([value]))


def captured(value):
    return lambda k, result: fill(k, value, result)


@pytest.mark.parametrize(
    ("first", "second", "are_one"),
    [
        pytest.param((copy, one(), one()), (copy, one(), one()), True, id="other buffers"),
        pytest.param((copy, constant(1), one()), (copy, constant(2), one()), True, id="other weights"),
        pytest.param((copy, one(), one()), (copy, *[one()] * 2), False, id="one buffer twice"),
        pytest.param((fill, 0.0, one()), (fill, -0.0, one()), False, id="signed zeros"),
        pytest.param((captured(1.0), one()), (captured(1.0), one()), True, id="equal closures"),
        pytest.param((captured(1.0), one()), (captured(2.0), one()), False, id="other closures"),
        pytest.param(
            (partial(copy, result=one()), one()), (partial(copy, result=one()), one()), True, id="partials"
        ),
        pytest.param(
            (fill_from_constant, constant(1), one()),
            (fill_from_constant, constant(2), one()),
            False,
            id="values in the code",
        ),
        pytest.param(
            *[(lambda k, result: copy(k, one(), result), one())] * 2, False, id="a buffer of its own"
        ),
    ],
)
def test_which_steps_share_a_kernel(first, second, are_one):
    schedule, writer = Schedule(CpuBackend(host_target())), KernelWriter()
    for launch in (first, second):
        schedule.launch("test", *launch)
    earlier, later = map(writer.write, schedule.steps)
    assert (earlier.kernel is later.kernel) == are_one


def test_a_program_is_the_same_on_any_number_of_cores(monkeypatch):
    def on(cores):
        monkeypatch.setattr(compiler, "available_cores", lambda: cores)
        threads.clear()
        return compiled(model), len(threads) > 1

    def noted(*arguments):
        threads.add(threading.get_ident())
        return object_code(*arguments)

    model, threads, object_code = layers(1), set(), machine.object_code
    monkeypatch.setattr(backend, "OBJECT_COST", 1)
    monkeypatch.setattr(machine, "object_code", noted)
    (alone, had_help), (together, has_help) = on(1), on(4)
    assert (alone, had_help, has_help) == (together, False, True)


def test_llvm_works_while_another_thread_holds_llvmlites_lock():
    from llvmlite.binding import ffi

    unit = LlvmDefinition("f", "define i64 @f() { ret i64 7 }", {})
    expected, codes = machine.object_code([unit], host_target()), []
    thread = threading.Thread(target=lambda: codes.append(machine.object_code([unit], host_target())))
    with ffi.lib._lock:
        thread.start()
        thread.join(HANG)
        assert codes == [expected]


def test_text_that_llvm_refuses_is_an_error_with_its_reason():
    with pytest.raises(RuntimeError, match="undefined value '%nothing'"):
        machine.object_code([LlvmDefinition("f", "define i64 @f() { ret i64 %nothing }", {})], host_target())


def bytes_kept_per_function(is_tile):
    def heap_after_translating():
        machine.object_code(units, host_target())
        return mallinfo().uordblks

    class Mallinfo(ctypes.Structure):
        _fields_ = [("before", ctypes.c_int * 7), ("uordblks", ctypes.c_int), ("after", ctypes.c_int * 2)]

    mallinfo = ctypes.CFUNCTYPE(Mallinfo)(("mallinfo", ctypes.CDLL(None)))
    units = [
        LlvmDefinition(f"f{i}", f"define i64 @f{i}() {{ ret i64 {i} }}", {}, is_tile=is_tile)
        for i in range(100)
    ]
    sizes = [heap_after_translating() for _ in range(24)]
    return np.median(np.diff(sizes)) / len(units)  # the first ones also fill glibc's caches of freed blocks


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="glibc counts the bytes in use")
@pytest.mark.parametrize("is_tile", [False, True])
def test_translating_leaks_nothing(is_tile):
    """A new release of llvmlite fails this, unless it has mended its leak or `machine` knows of it."""
    assert in_a_new_process(bytes_kept_per_function, is_tile) < 200
