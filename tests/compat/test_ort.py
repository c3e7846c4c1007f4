"""The drop-ins. onnxruntime itself says what `stolon.compat.ort` should do."""

import json
import pickle
import queue
import threading
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest

import stolon
from stolon.compat import backend, ort
from tests.helpers.models import assert_close, parse
from tests.helpers.runtime import COUNTER, FOREVER, HANG, count_to

X = np.float32([[1, -2, 3]])
CPU = "CPUExecutionProvider"
SCALED = "g (float[2048] x) => (float[2048] y) { p = Mul(x, w) y = Add(p, b) }"


@pytest.fixture
def model():
    model = parse(
        "g (float[N, 3] x, float[3] w) => (float[N, 3] sum, int64[N, 3] whole) {"
        " sum = Add(x, w) whole = Cast <to = 7> (x) }",
        w=X[0],
    )
    model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "p", "d", "a", "b"
    onnx.helper.set_model_props(model, {"character": "a\n字"})
    return model


def sessions(model, configure=lambda engine, options: None):
    def session_of(engine):
        configure(engine, options := engine.SessionOptions())
        return engine.InferenceSession(model.SerializeToString(), options)

    return [session_of(ort), session_of(onnxruntime)]


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


class TestOrt:
    def test_describes_a_model(self, model):
        ours, theirs = sessions(model)
        for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
            assert described(getattr(ours, method)()) == described(getattr(theirs, method)())
        for name, value in vars(ours.get_modelmeta()).items():
            assert value == getattr(theirs.get_modelmeta(), name), name

    @pytest.mark.parametrize(
        "declared",
        [
            *("double", "float16[?, 2]", "bfloat16[1]", "string[N]", "bool[1]", "uint8[1]"),
            *("seq(float[2])", "optional(int64[2])", "optional(seq(float[2]))"),
        ],
    )
    def test_types(self, declared):
        ours, theirs = sessions(parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
        assert described(ours.get_inputs()) == described(theirs.get_inputs())

    @pytest.mark.parametrize("names", [None, [], ["whole", "sum"], ["whole"], ("sum", "sum")])
    @pytest.mark.parametrize("feeds", [{"x": X}, {"x": X.tolist()}, {"x": X, "w": -X[0]}])
    def test_runs(self, model, names, feeds):
        ours, theirs = (session.run(names, feeds) for session in sessions(model))
        assert isinstance(ours, list)
        assert_close(ours, theirs)

    def test_a_subclass_with_options_and_providers(self, model, tmp_path):
        class Session(ort.InferenceSession):
            def __init__(self, path, **options):
                super().__init__(path, **options)
                self.model = self._model = "the subclass's own"

        onnx.save(model, tmp_path / "model.onnx")
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = [("TensorrtExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
        with pytest.warns(UserWarning, match="TensorrtExecutionProvider"):
            session = Session(tmp_path / "model.onnx", sess_options=options, providers=providers)
        session.set_providers(["CPUExecutionProvider"], [{}])
        assert session.get_providers() == ["CPUExecutionProvider"]
        assert session._model_path == str(tmp_path / "model.onnx")
        assert_close(session.run(["sum"], {"x": X}), [2 * X])

    @pytest.mark.parametrize(("asked", "given"), [(0, None), (3, 3)])
    def test_threads(self, model, monkeypatch, asked, given):
        monkeypatch.setattr(ort.session, "load", load := Mock(wraps=stolon.load))
        ort.InferenceSession(model.SerializeToString(), ort.SessionOptions(intra_op_num_threads=asked))
        assert load.call_args.kwargs.get("threads") == given

    @pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
    def test_options_have_the_same_defaults(self, name):
        ours, theirs = getattr(ort, name)(), getattr(onnxruntime, name)()
        for field in (field for field in ours.__slots__ if not field.startswith("_")):
            value = getattr(theirs, field)
            assert getattr(ours, field) == getattr(value, "value", value), field

    def test_terminate(self):
        products = " ".join(f"a{i + 1} = MatMul(a{i}, a0)" for i in range(200))
        session, _ = sessions(parse(f"g (float[N, N] a0) => (float[N, N] a200) {{ {products} }}"))
        options = ort.RunOptions()
        threading.Timer(0.05, setattr, (options, "terminate", True)).start()
        for size in (1024, 1):  # stopped on the way, and before it starts
            with pytest.raises(stolon.StolonError, match="terminate"):
                session.run(None, {"a0": np.eye(size, dtype="f")}, options)
        options.terminate = False
        assert_close(session.run(None, {"a0": np.eye(2, dtype="f")}, options), [np.eye(2, dtype="f")])

    def test_the_first_available_provider_is_the_device(self, model, opencl):
        name, cpu = "OpenCLExecutionProvider", "CPUExecutionProvider"
        assert ort.get_available_providers()[-2:] == [cpu, name]
        session = ort.InferenceSession(model.SerializeToString(), providers=[cpu, name])
        assert session._sess.summary().stages == ["cpu"]
        session.set_providers([name, cpu], [{"device_id": 0}, {}])
        assert session._sess.summary().stages == ["opencl:0"]
        assert session.get_provider_options() == {name: {"device_id": "0"}, cpu: {}}
        with pytest.raises(stolon.DeviceError, match="opencl:99"):
            session.set_providers([(name, {"device_id": 99})])
        assert session.get_providers() == [name, cpu]
        assert_close(session.run(["sum"], {"x": X}), [2 * X])

    @pytest.mark.parametrize(
        ("key", "text", "cause"),
        [
            ("stolon.memory", "1g", "stolon.memory_limit"),
            ("stolon.memory_limit", "much", "number of bytes"),
            ("stolon.stages", "two", "stolon.stages"),
            ("stolon.placement", "*=cpu", "stolon.placement"),
            ("stolon.precision", "low", "tf32"),
            ("stolon.cluster", "no port", "cluster must be 'auto'"),
        ],
    )
    def test_wrong_config_entries(self, model, key, text, cause):
        options = ort.SessionOptions()
        options.add_session_config_entry(key, text)
        with pytest.raises(stolon.InputError, match=cause):
            ort.InferenceSession(model.SerializeToString(), options)

    @pytest.mark.parametrize("engine", [ort, onnxruntime])
    def test_run_async(self, model, engine):
        options, answers = engine.SessionOptions(), queue.SimpleQueue()
        options.intra_op_num_threads = 2  # onnxruntime's least for it
        session = engine.InferenceSession(model.SerializeToString(), options)
        feeds = {"x": X}, {"x": np.ones((1, 2), "f")}
        session.run_async(["whole", "sum"], feeds[0], lambda *answer: answers.put(answer), "mine")
        results, *rest = answers.get(timeout=HANG)
        assert_close(results, [X.astype(np.int64), 2 * X])
        assert rest == ["mine", ""]
        session.run_async(None, feeds[1], lambda *answer: answers.put(answer), 7)
        results, user_data, error = answers.get(timeout=HANG)
        assert (results, user_data) == ([], 7)
        assert "input" in error

    def test_terminate_stops_run_async(self):
        session, options = ort.InferenceSession(COUNTER.SerializeToString()), ort.RunOptions()
        errors = queue.SimpleQueue()
        for turns in (FOREVER, 1):  # stopped on the way, and before it starts
            session.run_async(None, count_to(turns), lambda *answer: errors.put(answer[2]), None, options)
            options.terminate = True
            assert "terminate" in errors.get(timeout=HANG)

    def test_profiles_may_overlap_and_are_written_when_a_session_is_dropped(self, model, tmp_path):
        def profiled(prefix):
            options = ort.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / prefix))
            session = ort.InferenceSession(model.SerializeToString(), options)
            session.run(None, {"x": X})
            return session

        def runs_in(path):
            return sum(event.get("cat") == "run" for event in json.loads(Path(path).read_text()))

        with pytest.raises(stolon.InputError, match="cannot write"):
            profiled("absent/folder")
        assert stolon.device().trace is None
        first, second = profiled("first"), profiled("second")
        assert runs_in(first.end_profiling()) == 2
        assert first.end_profiling() == sessions(model)[0].end_profiling() == ""
        second.run(None, {"x": X})
        del second
        assert [runs_in(path) for path in tmp_path.glob("second_*.json")] == [2]
        assert stolon.device().trace is None

    @pytest.mark.parametrize(
        ("declared", "node"),
        [
            *((x, "Relu(x)") for x in ("float[]", "float[?, ?]", "float[A, B]", "float[N, 3]")),
            ("float[]", "Concat <axis = 0> (x, x)"),
            ("float[]", "Reshape(x, pairs)"),
            ("float[]", "ReduceSum <keepdims = 0> (x)"),
            ("int64[]", "NonZero(x)"),
        ],
    )
    def test_output_shapes_are_inferred(self, declared, node, tmp_path):
        model = parse(f"g (float[N, 3] x) => ({declared} y) {{ y = {node} }}", pairs=[-1, 2])
        onnx.save(model, path := tmp_path / "model.onnx")
        ours, theirs = ort.InferenceSession(path), onnxruntime.InferenceSession(path)
        path.unlink()
        assert described(ours.get_outputs()) == described(theirs.get_outputs())

    def test_a_named_size_can_be_overridden(self, model):
        ours, theirs = sessions(model, lambda _, options: options.add_free_dimension_override_by_name("N", 4))
        for method in ("get_inputs", "get_outputs"):
            assert described(getattr(ours, method)()) == described(getattr(theirs, method)())

    def test_a_denoted_size_can_be_overridden(self):
        model = parse("g (float[N, ?, M] x) => (float[N, 2, M] y) { y = Concat <axis = 1> (x, x) }")
        batch, channel, _ = model.graph.input[0].type.tensor_type.shape.dim
        batch.denotation, channel.denotation = "DATA_BATCH", "DATA_CHANNEL"

        def configure(_, options):
            options.add_free_dimension_override_by_denotation("data_batch", 4)
            options.add_free_dimension_override_by_denotation("DATA_CHANNEL", 1)

        for session in sessions(model, configure):
            assert [session.get_inputs()[0].shape, session.get_outputs()[0].shape] == [
                [4, 1, "M"],
                [4, 2, "M"],
            ]

    @pytest.mark.parametrize("dtype", [str, object, bytes, np.void])
    def test_kinds_of_text(self, dtype):
        words = ["même", "naïf"]
        text = np.array([x.encode() for x in words] if dtype in (bytes, np.void) else words, dtype)
        session, _ = sessions(parse("g (string[2] x) => (string[2] y) { y = Identity(x) }"))
        assert session.run(None, {"x": text})[0].tolist() == words

    def test_bytes_must_be_text(self):
        session, _ = sessions(parse("g (string[1] x) => (string[1] y) { y = Identity(x) }"))
        with pytest.raises(stolon.InputError, match=r"'x'.*UTF-8"):
            session.run(None, {"x": np.array([b"\xff"])})

    def test_an_output_is_never_a_feed(self):
        session, _ = sessions(parse("g (float[1, 3] x) => (float[1, 3] x) {}"))
        for feed in (X, ort.OrtValue.ortvalue_from_numpy(X)):
            (result,) = session.run(None, {"x": feed})
            assert np.array_equal(result, X)
            assert not np.shares_memory(result, X)

    @pytest.mark.parametrize(
        "arguments",
        [
            (3, None),
            (CPU, None),
            ([3], None),
            ([CPU], 3),
            ([CPU], ["a"]),
            ([CPU] * 2, [{}]),
            ([(CPU, {})], [{}]),
        ],
    )
    def test_malformed_providers(self, model, arguments):
        with pytest.raises(stolon.InputError, match="providers is a list"):
            ort.InferenceSession(model.SerializeToString(), None, *arguments)

    def test_the_cpu_is_the_last_of_all_providers(self):
        assert set(ort.get_available_providers()) <= set(ort.get_all_providers())
        assert ort.get_all_providers()[-1] == onnxruntime.get_all_providers()[-1]

    def test_added_initializers_replace_the_models(self, tmp_path):
        model, other = parse(SCALED, w=np.ones(2048, "f"), b=np.ones(2048, "f")), np.arange(2048, dtype="f")
        kept = []  # onnxruntime takes no reference of its own

        def replacing(engine, options, array=other):
            kept.append(engine.OrtValue.ortvalue_from_numpy(array))
            options.add_initializer("w", kept[-1])

        assert_close(*(x.run(None, {"x": other}) for x in sessions(model, replacing)))
        with pytest.raises(stolon.InputError, match=r"'w' is float32\[2048\], not float32\[3\]"):
            sessions(model, partial(replacing, array=X[0]))
        # The file of one of them is missing, and that of the other is read.
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
        (tmp_path / "w").unlink()
        options = ort.SessionOptions()
        options.add_external_initializers(["w"], [ort.OrtValue.ortvalue_from_numpy(other)])
        assert_close(
            ort.InferenceSession(tmp_path / "m.onnx", options).run(None, {"x": other}), [other**2 + 1]
        )

    @pytest.mark.parametrize("engine", [ort, onnxruntime])
    def test_a_file_of_weights_may_be_given_in_memory(self, tmp_path, engine):
        x = np.arange(2048, dtype="f")
        onnx.save(parse(SCALED, w=x, b=-x), tmp_path / "m.onnx", save_as_external_data=True, location="data")
        content, options = (tmp_path / "data").read_bytes(), engine.SessionOptions()
        (tmp_path / "data").unlink()
        options.add_external_initializers_from_files_in_memory(["data"], [content], [len(content)])
        assert_close(engine.InferenceSession(tmp_path / "m.onnx", options).run(None, {"x": x}), [x * x - x])

    @pytest.mark.parametrize("weights_file", [None, "weights.bin"])
    def test_the_optimized_model_is_written(self, tmp_path, weights_file):
        x = np.arange(2048, dtype="f")
        options = ort.SessionOptions(optimized_model_filepath=str(tmp_path / "out.onnx"))
        if weights_file:
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", weights_file
            )
        for _ in range(2):
            ort.InferenceSession(parse(SCALED, w=x, b=x).SerializeToString(), options)
        assert {path.name for path in tmp_path.iterdir()} == {"out.onnx", weights_file} - {None}
        assert_close(onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"x": x}), [x * x + x])

    def test_set_seed(self, monkeypatch):
        monkeypatch.setattr(ort.session, "_SEED", [None])
        nodes = "a = RandomUniformLike(x) b = RandomUniformLike(x) c = Dropout(x, half, yes)"
        outputs = "float[64] a, float[64] b, float[64] c"
        model = parse(f"g (float[64] x) => ({outputs}) {{ {nodes} }}", half=np.float32(0.5), yes=True)

        def draws(seed):
            ort.set_seed(seed)
            session = ort.InferenceSession(model.SerializeToString())
            return [y.tobytes() for _ in range(2) for y in session.run(None, {"x": np.ones(64, "f")})]

        assert draws(3) == draws(3)
        assert len({*draws(3), *draws(-4)}) == 12

    @pytest.mark.parametrize("by_path", [False, True])
    def test_a_session_can_be_pickled(self, model, tmp_path, monkeypatch, by_path):
        monkeypatch.chdir(tmp_path)
        onnx.save(model, "model.onnx")
        options = ort.SessionOptions(intra_op_num_threads=1, enable_profiling=True)
        session = ort.InferenceSession("model.onnx" if by_path else model.SerializeToString(), options)
        session.binding = session.io_binding()
        session.binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
        pickled = pickle.dumps(session)
        assert session.end_profiling()
        monkeypatch.chdir(tmp_path.parent)
        again = pickle.loads(pickled)
        assert_close(again.run(["sum"], {"x": X}), [2 * X])
        assert described(again.get_outputs()) == described(session.get_outputs())
        assert (again.get_session_options().intra_op_num_threads, again.end_profiling()) == (1, "")
        again.binding.bind_output("sum")
        with pytest.raises(stolon.InputError, match="'x' is missing"):
            again.run_with_iobinding(again.binding)


class TestBackend:
    @pytest.mark.parametrize("inputs", [X, [X], {"x": X}])
    def test_run_model(self, model, inputs):
        outputs = backend.run_model(model, inputs)
        assert_close([outputs[0], outputs["whole"]], [2 * X, X.astype(np.int64)])

    def test_run_node(self):
        node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
        assert_close(backend.run_node(node, [X, np.float32(2)], opset_version=13), [X.clip(max=2)])

    def test_on_a_gpu(self, model, gpu):
        prepared = backend.prepare(model, gpu.upper(), threads=1)
        assert prepared.model.summary().stages == [f"{gpu}:0"]
        assert_close([prepared.run(X)["sum"]], [2 * X])

    def test_refusals(self, model):
        assert not backend.supports_device("CUDA:99")
        with pytest.raises(stolon.DeviceError):
            backend.prepare(model, "CUDA:99")
        with pytest.raises(stolon.InputError, match="2 were given"):
            backend.run_model(model, [X, X])
