import random

import numpy as np
import pytest

from stolon.core.dims import symbol
from stolon.core.dtypes import F32, I64
from stolon.core.errors import InputError, ModelError
from stolon.core.guards import Guard, GuardFailed, check
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile
from stolon.ir import ops
from stolon.ir.assumptions import Assumptions, Undecided
from stolon.ir.folding import LARGEST_GROWTH
from stolon.ir.graph import Builder
from stolon.ir.primitive import Mismatch, Type
from stolon.ir.printer import render
from stolon.ir.reading import read_array, read_dims
from stolon.storage.source import Source
from tests.helpers.interpreter import interpret
from tests.helpers.models import parse, run_interpreter
from tests.helpers.verifier import verify

N, M = symbol("in0.0"), symbol("in1.0")


@pytest.fixture
def builder():
    return Builder()


def lowered(text, **weights):
    file = ModelFile(Source(parse(text, **weights).SerializeToString()))
    return lower(file, file.signature().inputs)


def primitives(graph):
    return [node.op for node in graph.nodes if node.op != "constant"]


class TestBuilder:
    def test_repeated_work_is_merged_and_unused_work_dropped(self, builder):
        x = builder.input(F32, (N,))
        ops.exp(x)
        assert primitives(builder.finish([(x + 1) * (x + 1)])) == ["add", "mul"]

    def test_constants_merge_only_if_their_bits_do(self, builder):
        assert builder.constant(0.0, F32) is builder.constant(0.0, F32)
        assert builder.constant(0.0, F32) is not builder.constant(-0.0, F32)

    def test_static_sizes_that_do_not_broadcast_are_a_mismatch(self, builder):
        with pytest.raises(Mismatch, match="2 and 3"):
            builder.input(F32, (2,)) + builder.input(F32, (3,))

    @pytest.mark.parametrize("node", ["ReduceMax", "MaxPool<kernel_shape=[2]>"])
    @pytest.mark.parametrize("to", [17, 22], ids=["float8", "int4"])
    def test_a_maximum_of_a_narrow_format_is_refused(self, node, to):
        with pytest.raises(ModelError, match="is not defined for"):
            lowered(f"g (float[1, 1, 4] x) => (y) {{ n = Cast<to={to}>(x) y = {node}(n) }}")

    def test_a_size_may_stand_on_either_side_of_a_tensor(self, builder):
        x = builder.input(F32, (N,))
        (y,) = interpret(builder.finish([N * (N - x) + N]), [np.float32([1, 5])])
        assert y.tolist() == [4, -4]

    def test_a_host_result_gets_a_new_symbol(self, builder):
        (found,) = builder.host("ranks", [builder.input(F32, (N,))], [(I64, (None,))])
        graph = builder.finish([builder.sizes(found.shape)])
        verify(graph)
        assert interpret(graph, [np.float32([3, 0, 4])])[0].tolist() == [3]

    def test_host_work_is_merged_unless_it_is_random(self, builder):
        x, spread = builder.input(F32, (N,)), {"seed": (), "low": 0.0, "high": 1.0}
        for _ in range(2):
            builder.host("ranks", [x], [(I64, (None,))])
            builder.host("random_uniform", [], [(F32, ())], shape=(), dtype=F32, **spread)
        assert primitives(builder.finish([])) == ["ranks", "random_uniform", "random_uniform"]

    def test_a_wrong_statement_about_a_host_result_fails_a_guard(self, builder):
        results = builder.host("ranks", [builder.input(F32, (N,))], [(I64, (N + 1,))])
        with pytest.raises(GuardFailed):
            interpret(builder.finish(results), [np.float32([3, 0])])


class TestFolding:
    def test_constants_fold(self, builder):
        assert (builder.constant([1, 2], F32) * 3).array.tolist() == [3, 6]

    def test_a_large_broadcast_does_not(self, builder):
        assert ops.full(builder, [LARGEST_GROWTH + 1], 0, F32).op == "broadcast"

    def test_sizes_stay_symbolic_without_guards(self, builder):
        sizes = builder.sizes([N, M])
        assert read_dims(ops.reduce(sizes * 6 / 2, "mul", [0])) == [9 * N * M]
        assert read_dims(ops.where(ops.equal(sizes, -1), 1, sizes)) == [N, M]
        assert builder.assume.guards == {"": []}

    @pytest.mark.parametrize(
        ("nodes", "expected"),
        [
            ("a = Mul(n, n) b = Mul(a, a) y = Mul(b, n)", 10**20),
            ("a = Sub(n, typical) y = Mul(a, huge)", (10**4 - 64) * 3**39),
        ],
    )
    def test_sizes_wrap_as_tensors_do(self, run, nodes, expected):
        model = parse(f"g (float[n] x) => (y) {{ n = Shape(x) {nodes} }}", typical=[64], huge=[3**39])
        (y,) = run(model, {"x": np.zeros(10**4, np.float32)})
        assert y.view(np.uint64).tolist() == [expected % 2**64]

    def test_fed_integers_that_serve_as_sizes_wrap_too(self):
        model = parse(
            "g (float[5] x, int64[1] e) => (y) { end = Add(e, e) y = Slice(x, zero, end) }", zero=[0]
        )
        for half, length in (2, 4), (2**63 - 1, 3):
            (y,) = run_interpreter(model, {"x": np.zeros(5, np.float32), "e": np.int64([half])})
            assert len(y) == length

    def test_reading_traces_arithmetic_back_to_an_input(self, builder):
        start = builder.input(I64, (1,))
        (end,), (first,) = read_dims(start + 4), read_dims(start)
        assert end - first == 4

    def test_reading_fed_floats_needs_a_run(self):
        def build(builder):
            return read_array(builder.input(F32, (2,)))

        first, scales = Builder(), np.float32([0.1, -2])
        with pytest.raises(Undecided):
            build(first)
        with pytest.raises(GuardFailed) as failure:
            interpret(first.finish(None), [scales])
        np.testing.assert_array_equal(build(Builder(Assumptions(failure.value.bindings))), scales)


class TestGuards:
    def test_what_is_proved_or_implied_adds_no_guard(self):
        assume = Assumptions()
        assert assume.at_most(0, N * M)
        assert not assume.equal(2 * N, 7)
        assert assume.at_most(N, 512)
        assert assume.at_most(2 * N, 1025)
        assert not assume.equal(N, 0)
        assume.require_at_most(1, N, "empty")
        assert assume.guards[""] == [Guard(N, "<=", 512), Guard(N, "!=", 0)]

    def test_facts_overrule_a_guess(self):
        assert Assumptions().equal(N, M, likely=True)
        assert not Assumptions({"in0.0": 2, "in1.0": 1}).equal(N, M, likely=True)

    def test_a_failed_requirement_blames_the_input(self):
        assume = Assumptions()
        assume.require_equal(N, 3, "needs three rows")
        with pytest.raises(InputError, match="needs three rows"):
            check(assume.guards[""], {"in0.0": 2})

    def test_every_answer_is_true_wherever_the_guards_hold(self):
        rng = random.Random(0)
        points = [{"in0.0": n, "in1.0": m} for n in range(7) for m in range(7)]
        for _ in range(150):
            bindings = rng.choice(points)
            assume, answers = Assumptions(bindings), []
            for _ in range(6):
                left = rng.choice([N, N - M, N // 2, N % 3]) * rng.choice([-3, -1, 1, 2])
                question = Guard(left, rng.choice(["==", "<="]), rng.randint(-6, 6))
                ask = assume.equal if question.relation == "==" else assume.at_most
                answers.append((question, ask(question.left, question.right)))
            served = [point for point in points if all(guard.holds(point) for guard in assume.guards[""])]
            assert bindings in served
            assert all(question.holds(point) == answer for point in served for question, answer in answers)


class TestLowering:
    def test_shape_arithmetic_launches_nothing(self):
        graph = lowered(
            """g (float[B,T,8] x) => (float[B,T,2,4] y) {
                s = Shape(x) front = Slice(s, zero, two)
                t = Concat<axis=0>(front, heads) y = Reshape(x, t) }""",
            zero=[0],
            two=[2],
            heads=[2, -1],
        )
        assert (primitives(graph), graph.guards) == (["reshape"], {"": []})
        assert graph.outputs[0].shape == (N, symbol("in0.1"), 2, 4)

    @pytest.mark.parametrize(("past", "new"), [(0, 5), (0, 1), (1, 1), (70, 1)])
    def test_one_variant_serves_every_step_of_a_decoder(self, past, new):
        graph = lowered(
            """g (float[P] past, float[T] new) => (float[T] y) {
                all = Concat<axis=0>(past, new) start = Shape(past) end = Shape(all)
                places = Slice(table, start, end) y = Add(new, places) }""",
            table=np.arange(100, dtype=F32),
        )
        (y,) = interpret(graph, [np.zeros(past, F32), np.zeros(new, F32)])
        assert y.tolist() == list(range(past, past + new))

    def test_a_range_of_floats_keeps_the_size_that_it_came_from(self):
        graph = lowered(
            "g (float[N] x) => (float[N] y) { n = Size(x) end = Cast<to=1>(n) y = Range(zero, end, one) }",
            zero=np.float32(0),
            one=np.float32(1),
        )
        assert graph.outputs[0].shape == (N,)
        assert interpret(graph, [np.zeros(3, F32)])[0].tolist() == [0, 1, 2]

    def test_sizes_that_must_be_equal_become_one_symbol(self):
        graph = lowered("g (float[A] a, float[B] b) => (float[A] y) { y = Add(a, b) }")
        assert [value.shape for value in graph.inputs] == [(N,), (N,)]
        assert primitives(graph) == ["add"]


class TestVerifier:
    def test_a_wrong_type(self, builder):
        outputs = builder.append("exp", [builder.input(F32, (N,))], {}, [Type(F32, (3,))])
        with pytest.raises(AssertionError, match="should be"):
            verify(builder.finish(outputs))

    def test_a_use_before_its_definition(self, builder):
        graph = builder.finish([-ops.exp(builder.input(F32, (N,)))])
        graph.nodes.reverse()
        with pytest.raises(AssertionError, match="not defined"):
            verify(graph)

    def test_an_unbound_symbol(self, builder):
        with pytest.raises(AssertionError, match="not bound"):
            verify(builder.finish([ops.iota(builder, M)]))


def test_the_printer_shows_guards_nodes_and_origins():
    text = render(lowered("g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }"))
    assert "guard in1.0 == in0.0" in text
    assert "%2: float32[in0.0] = add(%0, %1)  # Add node 'y'" in text
