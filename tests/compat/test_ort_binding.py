"""`OrtValue` and `IOBinding`. A test that takes `engine` shows that onnxruntime does the same."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import stolon
from stolon.compat import ort
from stolon.compat.ort.element_types import TypeHelper
from tests.helpers.models import assert_close, parse
from tests.helpers.runtime import in_a_new_process

MODEL = parse(
    "g (float[N, 3] x) => (float[N, 3] a, float[N, 3] b) { a = Relu(x) b = Neg(x) }"
).SerializeToString()
X = np.float32([[1, -2, 3], [-4, 5, -6]])
BFLOAT16 = onnx.TensorProto.BFLOAT16
Value = ort.OrtValue


@pytest.fixture(params=[ort, onnxruntime], ids=["stolon", "onnxruntime"])
def engine(request):
    return request.param


def at(array):
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(), (2, 3), (2, 0)])
def test_a_value_describes_itself(dtype, shape):
    ours, theirs = (x.OrtValue.ortvalue_from_numpy(np.ones(shape, dtype)) for x in (ort, onnxruntime))
    kinds = "has_value", "is_tensor", "is_tensor_sequence", "is_sparse_tensor", "data_type", "element_type"
    for name in (*kinds, "shape", "device_name", "tensor_size_in_bytes", "__dlpack_device__"):
        assert getattr(ours, name)() == getattr(theirs, name)(), name
    assert TypeHelper.ort_type_to_numpy_type(ours.data_type()) is np.dtype(dtype).type


def test_a_value_shares_its_arrays_memory(engine):
    array = X.copy()
    value = engine.OrtValue.ortvalue_from_numpy(array)
    others = map(engine.OrtValue.from_dlpack, (array, array.__dlpack__(), value))
    views = value.numpy(), np.asarray(value), np.from_dlpack(value)
    assert {x.data_ptr() for x in (value, *others)} | {x.ctypes.data for x in views} == {array.ctypes.data}
    value.update_inplace(-X)
    assert_close([array, engine.OrtValue.ortvalue_from_numpy(X.T).numpy()], [-X, X.T])


def test_a_type_that_numpy_lacks(engine):
    model = parse("g (bfloat16[2, 3] x) => (bfloat16[2, 3] y) { y = Identity(x) }")
    session, bits = (
        engine.InferenceSession(model.SerializeToString()),
        X.astype(ml_dtypes.bfloat16).view("u2"),
    )
    value, result = engine.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, BFLOAT16), np.zeros_like(bits)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", "cpu", 0, BFLOAT16, bits.shape, result.ctypes.data)
    session.run_with_iobinding(binding)
    assert (value.data_type(), result.tolist()) == ("tensor(bfloat16)", bits.tolist())


def test_run_with_ort_values(engine):
    model = parse(
        "g (float[N, 3] x) => (seq(float[N, 3]) s, float[N, 3] y) { s = SequenceConstruct(x) y = Neg(x) }"
    )
    session = engine.InferenceSession(model.SerializeToString())
    y, s = session.run_with_ort_values(["y", "s"], {"x": engine.OrtValue.ortvalue_from_numpy(X)})
    assert (s.is_tensor(), s.is_tensor_sequence(), s.data_type()) == (False, True, "seq(tensor(float))")
    assert_close([y.numpy(), *session.run(["y"], {"x": y})], [-X, X])


def test_outputs_come_in_the_order_of_binding_and_stay_bound(engine):
    session, x = engine.InferenceSession(MODEL), X.copy()
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for name in "ba":
        binding.bind_output(name)
    assert not any(value.has_value() for value in binding.get_outputs())
    session.run_with_iobinding(binding)
    values, copies = binding.get_outputs(), binding.copy_outputs_to_cpu()
    x *= 2
    session.run_with_iobinding(binding)
    assert_close([*copies, *(value.numpy() for value in values)], [-X, X.clip(0), -x, x.clip(0)])
    binding.clear_binding_outputs()
    binding.bind_output("b")
    binding.bind_cpu_input("x", X[:1])
    session.run_with_iobinding(binding)
    assert_close([*binding.copy_outputs_to_cpu(), values[0].numpy()], [-X[:1], -x])


@pytest.mark.parametrize("rows", [2, 0])
def test_addresses_and_values_are_written(engine, rows):
    session, x = engine.InferenceSession(MODEL), X[:rows]
    a, b = np.empty_like(x), engine.OrtValue.ortvalue_from_shape_and_type(x.shape, np.float32)
    binding = engine.IOBinding(session)
    binding.bind_input("x", *at(x))
    binding.bind_output("a", *at(a))
    binding.bind_ortvalue_output("b", b)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert_close([a, b.numpy()], [x.clip(0), -x])


def bytes_that_a_bound_run_allocates():
    session, (x, a, b) = ort.InferenceSession(MODEL), np.ones((3, 2**16, 3), "f")
    binding = session.io_binding()
    binding.bind_input("x", *at(x))
    binding.bind_output("a", *at(a))
    binding.bind_output("b", *at(b))
    session.run_with_iobinding(binding)
    x *= 3
    tracemalloc.start()
    session.run_with_iobinding(binding)
    _, peak = tracemalloc.get_traced_memory()
    assert_close([a, b], [x, -x])
    return peak


def test_a_bound_run_copies_nothing():
    assert in_a_new_process(bytes_that_a_bound_run_allocates) < 2**16


def test_on_a_gpu(gpu):
    provider = {"cuda": "CUDAExecutionProvider", "opencl": "OpenCLExecutionProvider"}[gpu]
    session = ort.InferenceSession(MODEL, providers=[provider])
    x, b = Value.ortvalue_from_numpy(X, gpu), Value.ortvalue_from_shape_and_type(X.shape, np.float32, gpu)
    binding = session.io_binding()
    binding.bind_input("x", gpu, 0, np.float32, X.shape, x.data_ptr())
    binding.bind_output("a", gpu)
    binding.bind_output("b", gpu, 0, np.float32, X.shape, b.data_ptr())
    for given in (X, -X):
        x.update_inplace(given)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert [value.device_name() for value in binding.get_outputs()] == [gpu, gpu]
        assert_close([binding.copy_outputs_to_cpu()[0], b.numpy()], [given.clip(0), -given])
    binding.bind_output("a", gpu)
    binding.bind_output("b")
    session.run_with_iobinding(binding)
    assert [value.device_name() for value in binding.get_outputs()] == [gpu, "cpu"]
    assert_close(session.run(["b"], {"x": x}), [X])


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda b: b.bind_cpu_input("z", X), "no input 'z'"),
        (lambda b: b.bind_output("z"), "no output 'z'"),
        (lambda b: b.bind_ortvalue_input("x", X), "bound to an OrtValue"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [2, 3], 0), "the address 0"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, ["N", 3], 8), "a shape is"),
        (lambda b: b.bind_input("x", "cpu", 0, object, [2, 3], 8), "a type of number"),
        (lambda b: b.bind_input("x", "cpu", 0, 999, [2, 3], 8), "no element type"),
        (lambda b: b.bind_input("x", "cpu", 0, onnx.TensorProto.INT4, [2, 3], 8), "packs int4"),
        (lambda b: b.bind_output("a", "cpu", 0, np.float32, None, 8), "needs a shape"),
        (lambda b: b.bind_ortvalue_output("a", Value.ortvalue_from_numpy(X[:1].copy())), r"shape \[2, 3\]"),
        (lambda b: b.bind_ortvalue_output("a", Value.ortvalue_from_numpy(X.astype("d"))), "but is float64"),
        (lambda b: b.clear_binding_inputs(), "'x' is missing"),
        (lambda b: b.clear_binding_outputs(), "no output is bound"),
        (lambda b: b.get_outputs()[0].numpy(), "holds nothing"),
        (lambda b: ort.InferenceSession(MODEL).run_with_iobinding(b), "this session's"),
        (lambda _: Value.ortvalue_from_numpy([1.0]), "not a list"),
        (lambda _: Value.ortvalue_from_numpy(np.array(["a"])), "needs a type of number"),
        (lambda _: Value.ortvalue_from_numpy_with_onnx_type(X, BFLOAT16), "another size"),
        (lambda _: Value.ortvalue_from_numpy(X.copy()).update_inplace(X[0]), "cannot be updated"),
        (lambda _: Value.from_dlpack(X.T), "contiguous"),
        (lambda _: Value.from_dlpack("text"), "of this str"),
        (lambda _: TypeHelper.ort_type_to_numpy_type("seq(tensor(float))"), "no type for seq"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    session = ort.InferenceSession(MODEL)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("a")
    with pytest.raises(stolon.InputError, match=cause):  # noqa: PT012  (some show only in the run)
        mistake(binding)
        session.run_with_iobinding(binding)
